"""Presents a source's file as a PUT, for the destinations that keep a copy of it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Any

from ..config.root import Token
from ..errors import RetryableError, TooLargeError, TooSlowError
from ..receipts import Outcome, Receipt, RelayedFile
from ..tasks import TaskSet, cancel_and_wait
from ..units import show_size
from .failures import for_client
from .file_request import FileHeaders, FileRequest


def headers_of(file: RelayedFile) -> FileHeaders:
    return FileHeaders(file.path, file.content.size, (), None, "", None, None, file)


class RelayedRequest:
    """A `FileRequest` whose client never disconnects. End it with `aclose` if it was read."""

    token: Token | None = None
    id = ""

    def __init__(self, file: RelayedFile) -> None:
        self.disconnect: asyncio.Future[None] | None = asyncio.get_running_loop().create_future()
        self._file = file
        # A task downloads, because a timeout that cancels `receive` must not end the download.
        self._downloading: asyncio.Task[None] | None = None
        self._parts: asyncio.Queue[tuple[bytes, bool] | Exception] = asyncio.Queue(2)

    def file_headers(self) -> FileHeaders:
        return headers_of(self._file)

    def trailer_digests(self) -> Sequence[tuple[str, bytes]]:
        return ()

    async def receive(self) -> tuple[bytes, bool]:
        if (data := self._file.content.data) is not None:
            return data, False
        self._downloading = self._downloading or asyncio.create_task(self._download())
        if isinstance(part := await self._parts.get(), Exception):
            raise part
        return part

    async def wait_for_disconnect(self) -> None:
        await asyncio.Event().wait()

    async def aclose(self) -> None:
        if self._downloading:
            await cancel_and_wait([self._downloading])

    async def _download(self) -> None:
        try:
            async with aclosing(self._file.content.read()) as blocks:
                async for block in blocks:
                    for chunk in block:
                        await self._parts.put((chunk, True))
            await self._parts.put((b"", False))
        except Exception as error:  # noqa: BLE001 - `receive` raises it
            await self._parts.put(error)


async def put_relayed(
    put: Callable[[FileRequest], Awaitable[Outcome]], file: RelayedFile, setting: str, limit: int
) -> Outcome:
    """A file over `limit` fails for good, as waiting for room would hold up the source's others."""
    if file.content.size > limit:
        raise TooLargeError(f"the file is larger than {setting}, {show_size(limit)}; raise that")
    async with aclosing(RelayedRequest(file)) as request:
        outcome = await put(request)
    if isinstance(outcome.error, TooSlowError):  # that is no fault of the file, so it is retried
        return Outcome(RetryableError(f"the source's server was too slow: {outcome.error}"))
    return outcome


def start_relay(work: Coroutine[Any, Any, Outcome], tasks: TaskSet, destination: str) -> Receipt:
    """Runs `work` as one of the destination's tasks, so that a source cannot cancel an upload."""
    receipt = Receipt()

    async def run() -> None:
        try:
            outcome = await work
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - receipts must settle
            outcome = Outcome(for_client(error, destination))
        receipt.settle(outcome)

    tasks.start(run())
    return receipt
