"""Runs the encoder of an open file in threads, and gives each file that it makes a name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..delivery.upload import sha256_of
from ..errors import TooLargeError
from ..formats.base import Chunk, Encoder, FileBody, NameNeededError, NewFile
from ..formats.pipeline import OutputPipeline
from ..journal.entries import Delivery
from ..templates import FileInfo
from ..threads import Offload
from ..units import KIB
from .naming import FileNamer, Stamp
from .numbering import Numbering
from .ordering import AnyOrder

_INLINE_BYTES = 16 * KIB
"""Encoding this many bytes of lines takes less time than passing them to a thread."""
MakeEmpty = Callable[[FileInfo], FileBody]
NOT_ONE_FILE = "with filePerBatch, the batch must fit in one maxObjectBytes"


@dataclass(eq=False)
class NamingEncoder:
    """The files of one prefix and record type that one encoder makes."""

    _output: OutputPipeline
    _namer: FileNamer
    _numbering: Numbering
    _order: AnyOrder
    _prefix: str
    _record_type: str
    _name: str | None = None
    """The name that the client chose."""
    only_file_of: Delivery | None = None
    """With `filePerBatch`: records that do not fit in one file are an error."""
    _make_empty: MakeEmpty | None = None
    """For a batch with no records."""
    _stamp: Stamp | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._is_numbered = bool(self._numbering.counters(self._name))
        self._encoder = self._new_encoder(self._new_file)
        self._is_new = True

    @property
    def free_bytes(self) -> int:
        return self._encoder.free_bytes

    async def encode(self, chunks: list[Chunk], *, last: bool) -> list[FileBody]:
        """Empties `chunks`, and returns the files that are now complete."""
        if self._is_numbered and self.only_file_of:
            return await self._encode_and_then_number(chunks)
        bodies: list[FileBody] = []
        is_small = last and self._is_new and sum(chunk.size for chunk in chunks) <= _INLINE_BYTES
        is_small &= self._output.is_cheap_to_encode
        run: Offload = self._order.run_small if is_small else self._order.offload
        self._is_new = False
        while not await run(partial(self._encode, self._encoder, chunks, bodies, last)):
            self._stamp = await self._numbering.take(self._name)
        return bodies

    async def _encode_and_then_number(self, chunks: list[Chunk]) -> list[FileBody]:
        """A batch that is too large takes no number, so it is first encoded on trial."""
        trial = self._new_encoder(partial(self._file_with, None))
        bodies: list[FileBody] = []
        await self._order.offload(partial(self._encode, trial, chunks.copy(), bodies, last=True))
        self._stamp = await self._numbering.take(self._name, self.only_file_of)
        if not self._output.holds_its_name:
            chunks.clear()
            return [replace(body, file=self._new_file()) for body in bodies]
        bodies.clear()
        await self._order.offload(partial(self._encode, self._encoder, chunks, bodies, last=True))
        return bodies

    def _encode(
        self, encoder: Encoder[Any], chunks: list[Chunk], bodies: list[FileBody], last: bool
    ) -> bool:
        """Runs in a thread, and adds to `bodies`. False if it needs a number to go on."""
        try:
            try:
                self._add(encoder.write(chunks), bodies)
            finally:
                chunks.clear()
            if last:
                self._add(encoder.finish(), bodies)
        except NameNeededError:
            return False
        return True

    def _add(self, encoded: Sequence[FileBody], bodies: list[FileBody]) -> None:
        if len(bodies) + len(encoded) > 1 and self.only_file_of:
            raise TooLargeError(NOT_ONE_FILE)
        wrapped = map(self._output.wrap, encoded)
        bodies += wrapped if self._output.encryptor else map(with_sha256, wrapped)

    def _new_encoder(self, new_file: NewFile) -> Encoder[Any]:
        if self._make_empty:
            return _EmptyEncoder(self._make_empty, new_file)
        return self._output.format.encoder(new_file, keep_whole=self.only_file_of is not None)

    def _new_file(self) -> FileInfo:
        stamp, self._stamp = self._stamp, None
        if self._is_numbered and stamp is None:
            if self.only_file_of:
                raise TooLargeError(NOT_ONE_FILE)
            raise NameNeededError
        return self._file_with(stamp)

    def _file_with(self, stamp: Stamp | None) -> FileInfo:
        return self._namer.new_file(self._prefix, self._record_type, self._name, stamp=stamp)


def with_sha256(body: FileBody) -> FileBody:
    return replace(body, sha256=sha256_of(body.parts))


@dataclass
class _EmptyEncoder:
    _make: MakeEmpty
    _new_file: NewFile
    free_bytes: int = 0

    def write(self, chunks: Sequence[Chunk]) -> list[FileBody]:
        return []

    def finish(self) -> list[FileBody]:
        return [self._make(self._new_file())]
