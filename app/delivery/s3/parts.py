"""Sends the parts of one multipart upload, several at a time and in bounded memory."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from ...backoff import Backoff
from ...errors import RemoteError, ServerRefusalError
from ...remote.s3.session import Part, S3Session
from ...tasks import cancel_and_wait
from ...units import MIB

PART_BYTES = 8 * MIB
_MAX_PARTS = 10_000
_TRIES = 4
"""Of one part. A busy store fails a few requests, and a large file makes thousands."""


class TooManyPartsError(ServerRefusalError):
    """The file has grown past what its part size allows, and has to start again."""


def part_size(file_size: int) -> int:
    """Leaves room for 40% more, as `file_size` may be that before encryption with ASCII armor."""
    return max(PART_BYTES, (file_size * 7 // 5 // _MAX_PARTS // MIB + 1) * MIB)


@dataclass
class Parts:
    """What the store has of one upload. A later attempt sends only the parts that differ."""

    path: str
    """As the session takes it."""
    size: int
    _slots: asyncio.Semaphore
    """One for each full part that the destination has in flight."""
    _confirmed: dict[int, Part] = field(default_factory=dict)
    _count: int = 0

    @property
    def all(self) -> list[Part]:
        return [self._confirmed[number] for number in range(1, self._count + 1)]

    async def send_only(self, session: S3Session, data: bytes) -> None:
        """For a file of one part, which does not wait behind those of large files."""
        self._count = 1
        await self._send(session, 1, data)

    async def send(self, session: S3Session, blocks: AsyncIterator[bytes]) -> None:
        """Unless it is cancelled, it returns or raises only when no part is in flight."""
        sending: list[asyncio.Task[None]] = []
        self._count = 0
        try:
            async for block in blocks:
                if (number := self._count + 1) > _MAX_PARTS:
                    raise TooManyPartsError(f"the file needs more than {_MAX_PARTS} parts")
                await self._slots.acquire()
                sending.append(asyncio.create_task(self._send(session, number, block)))
                sending[-1].add_done_callback(lambda _: self._slots.release())
                self._count = number
                del block
                for task in [task for task in sending if task.done()]:
                    sending.remove(task)
                    task.result()
        except asyncio.CancelledError:
            await cancel_and_wait(sending)
            raise
        finally:
            results = await asyncio.gather(*sending, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result

    async def _send(self, session: S3Session, number: int, data: bytes) -> None:
        backoff = Backoff(first=0.1, cap=2.0)
        for tries_left in reversed(range(_TRIES)):
            old = self._confirmed.pop(number, None)
            try:
                self._confirmed[number] = await session.put_part(self.path, number, data, old)
                return
            except RemoteError as error:
                if error.permanent or session.closed or not tries_left:
                    raise
            await asyncio.sleep(backoff.next_delay())
