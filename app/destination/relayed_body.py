"""The body of an upload that reads a source's file as it goes, with no local copy."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial

from ..delivery.upload import UploadBody
from ..formats.whole_file import Output, WholeFileEncoder
from ..receipts import FileContent
from ..threads import Offload
from ..units import MIB

_HASH_BYTES = 2 * MIB
"""A thread hashes this much at once, while the next bytes are sent."""


class RelayedBody(UploadBody):
    """Reads the source again for each attempt, so that no file is too large for the spool.

    `size` and `sha256` describe the last `read` that reached its end. Before that, `size` is the
    source's, which compression and encryption change.
    """

    def __init__(
        self,
        content: FileContent,
        new_encoder: Callable[[Output], WholeFileEncoder] | None,
        offload: Offload,
    ) -> None:
        """Without `new_encoder`, the bytes stay as they are. `offload` hashes them."""
        self.size = content.size
        self._content, self._new_encoder, self._offload = content, new_encoder, offload
        self._reading: AsyncGenerator[bytes, None] | None = None

    async def read(self) -> AsyncIterator[bytes]:
        await self.close()
        self._reading = self._encoded(self._new_encoder) if self._new_encoder else self._unchanged()
        offset = 0
        async for chunk in self._reading:
            offset += len(chunk)
            self.farthest_read = max(self.farthest_read, offset)
            yield chunk
        self.size = offset

    def raise_if_failed(self) -> None:
        self._content.raise_if_failed()

    async def close(self) -> None:
        """Ends the download of an attempt that stopped reading."""
        if self._reading:
            await self._reading.aclose()

    async def _unchanged(self) -> AsyncGenerator[bytes, None]:
        digest, hashing = hashlib.sha256(), None
        unhashed: list[bytes] = []

        def update(chunks: list[bytes]) -> None:
            for chunk in chunks:
                digest.update(chunk)

        async with aclosing(self._content.read()) as blocks:
            async for block in blocks:
                unhashed += block
                if sum(map(len, unhashed)) >= _HASH_BYTES:
                    if hashing:
                        await hashing
                    hashing = asyncio.ensure_future(self._offload(partial(update, unhashed)))
                    unhashed = []
                for chunk in block:
                    yield chunk
        if hashing:
            await hashing
        await self._offload(partial(update, unhashed))
        self.sha256 = digest.hexdigest()

    async def _encoded(
        self, new_encoder: Callable[[Output], WholeFileEncoder]
    ) -> AsyncGenerator[bytes, None]:
        encoded: deque[bytes] = deque()  # the thread of an encrypting child appends too

        def keep(data: bytes, *, last: bool = False) -> None:
            encoded.append(data)

        encoder, pending = new_encoder(keep), list[bytes]()
        try:
            async with aclosing(self._content.read()) as blocks:
                async for block in blocks:
                    pending += block
                    if sum(map(len, pending)) >= MIB:
                        await encoder.write(pending, last=False)
                        pending = []
                    while encoded:
                        yield encoded.popleft()
            await encoder.write(pending, last=True)
            while encoded:
                yield encoded.popleft()
            self.sha256 = encoder.stored_sha256
        finally:
            await encoder.close()
