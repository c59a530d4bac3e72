"""Reads a file, or all files of a load, to the end before any record is delivered."""

import dataclasses
import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from ..decoding.base import RecordLocation
from ..decoding.registry import decoder_of
from ..errors import Cause, ClientError, InvalidRecordError, ServerRefusalError
from ..state.history import RejectedRecord
from .block_spool import BlockSpool
from .blocks import CheckedBlock, encoding_of, rejected_records
from .context import SourceContext
from .listing import ListedFile
from .reader import ChangedError, OpenedFile
from .target import Target, TooManyErrorsError, refusal

_COPIES_WITH_COLUMNS = 3
"""Records with declared columns hold their text and their values too."""
_MAX_LISTED = 10_000
"""How many bad records of a failed file or load are kept for the history. Each takes up to 3 KB."""


class WaitingForIdenticalError(ChangedError):
    """Part of another file with the same content may have been sent, so that one must go first."""

    def __init__(self, path: str) -> None:
        super().__init__(f"it has the same content as {path}, of which a part may have landed")
        self.path = path

    def as_refusal(self) -> ServerRefusalError:
        """For when that file cannot be read now. This one is then reported, and retried."""
        return ServerRefusalError(f"{self}; it waits until that file can be read", Cause.SERVER)


@dataclass
class CheckedFile:
    """A file that has passed the check, and whose blocks are waiting."""

    opened: OpenedFile
    first: int
    """How many blocks of other files are before its own in the spool."""
    spooled: int = 0
    """How many of its blocks are in the spool."""
    only_block: CheckedBlock | None = None
    same_as: str | None = None
    """With `skipIdentical`: the file that was delivered with the same content."""


class _Places(dict[int, RecordLocation]):
    """Where the records are that the destination will leave out. It replaces a block's text."""

    def __call__(self, number: int) -> RecordLocation:
        return self.get(number, RecordLocation())


class FileCheck:
    """Decodes files, counts their bad records, and asks the destination what it would refuse."""

    def __init__(self, context: SourceContext, target: Target) -> None:
        self.files: list[CheckedFile] = []
        self.bad: list[RejectedRecord] = []
        """The first bad records, and the last up to one more than are allowed."""
        self.bad_count = 0
        self.any_good = False
        self._context, self.target = context, target
        self._is_load = target.control_path is not None
        self._added = self._taken = 0
        self._contents: dict[bytes, str] = {}
        tracker = context.checkpoints
        memory = max(tracker.free_bytes, tracker.limit // 4)
        memory //= _COPIES_WITH_COLUMNS if target.rules.columns else 1
        self._spool = BlockSpool(context.reader.spool, memory)

    async def add(self, opened: OpenedFile) -> CheckedFile:
        """Raises a `ClientError` if the file, and with it a load, must deliver nothing."""
        checked, context, earlier = CheckedFile(opened, self._added), self._context, self.bad_count
        if not self._is_load:
            self.bad_count = opened.start.rejected
        # A load delivers the same content again if it is for another table.
        digest = hashlib.sha256(self.target.record_type.encode() + b"\0")
        if is_hashed := context.settings.skip_identical and not opened.start.position:
            opened.context.on_content = digest.update
        async with aclosing(context.reader.blocks(opened, self.target.rules)) as blocks:
            await self._add_blocks(blocks, checked)
        opened.start = replace(
            opened.start,
            checked=True,
            fingerprint=opened.start.fingerprint or opened.download.fingerprint,
            content=digest.digest() if is_hashed else opened.start.content,
        )
        if opened.start.content and context.settings.skip_identical:
            checked.same_as = await self.delivered_as(opened) or self._unfinished_as(opened)
        if checked.same_as:
            self.bad_count = earlier
            del self.bad[earlier:]
        self.files.append(checked)
        return checked

    async def blocks(self, checked: CheckedFile) -> AsyncGenerator[CheckedBlock, None]:
        """Call it for each of `files` in turn. It sets `opened.fetched` to show the progress."""
        file = checked.opened.download.file
        if checked.same_as:
            return
        if self._spool.has_overflowed:
            reader = self._context.reader
            await reader.rewind(checked.opened)
            async with aclosing(reader.blocks(checked.opened, self.target.rules)) as blocks:
                async for block in blocks:
                    yield block
            return
        while self._taken < checked.first + checked.spooled:
            block = await self._spool.take(file.path)
            self._taken += 1
            if (number := self._taken - checked.first) > 0:  # else an earlier file has left it
                checked.opened.fetched = file.size * number // checked.spooled
                yield block
        if checked.only_block:
            yield checked.only_block

    async def delivered_as(self, opened: OpenedFile) -> str | None:
        """The file that was delivered with the same content. It waits for one that is landing."""
        content = opened.start.content or b""
        await self._context.checkpoints.wait_for_content(content)
        return self._context.states.contents.find(content)

    async def aclose(self) -> None:
        await self._spool.aclose()

    async def _add_blocks(
        self, blocks: AsyncGenerator[CheckedBlock, None], checked: CheckedFile
    ) -> None:
        """Outside a load, a file's only block needs no check, as it is refused as a whole."""
        async for block in blocks:
            self._context.checkpoints.raise_if_failed()
            if not (self._is_load or checked.spooled or checked.only_block):
                checked.only_block = block
                continue
            first, checked.only_block = checked.only_block, None
            for each in filter(None, [first, block]):
                await self._add_block(each, checked.opened.download.file)
                checked.spooled += 1
                self._added += 1

    async def _add_block(self, block: CheckedBlock, file: ListedFile) -> None:
        target, settings = self.target, self._context.settings
        self._count(block.rejected, is_limited=not self._is_load)
        errors = await self._refused(block, file) if block.groups else []
        # Outside a load, the destination's own `maxErrorCount` may allow more.
        self._count(rejected_records(errors, file, block.locate), is_limited=False)
        if self._is_load and self.bad_count > target.max_errors:
            raise TooManyErrorsError(self.bad, target.max_errors)
        self.any_good |= sum(len(each.numbers) for each in block.groups.values()) > len(errors)
        places = _Places({e.record: block.locate(e.record) for e in errors if e.record})
        is_packed = not encoding_of(file.name, settings).is_plain or decoder_of(settings).is_binary
        block = dataclasses.replace(block, locate=places)
        await self._spool.add(block, file.path, compress=is_packed)

    def _count(self, rows: list[RejectedRecord], *, is_limited: bool) -> None:
        limit, before = self.target.max_errors, self.bad_count
        self.bad_count += len(rows)
        if is_limited and rows and self.bad_count > limit:
            raise TooManyErrorsError(self.bad + rows[: max(0, limit - before) + 1], limit)
        self.bad += rows[: max(0, limit + 1 - before)]
        del self.bad[_MAX_LISTED - 1 : -1]

    async def _refused(self, block: CheckedBlock, file: ListedFile) -> list[ClientError]:
        """The errors of the records that the destination would leave out."""
        batch = self.target.batch(block, self.target.max_errors - self.bad_count)
        try:
            await self.target.sink.validate(batch)
        except ClientError as error:
            if not (self._is_load and batch.rejects.errors):
                raise refusal(error, file, block) from None
            batch.rejects.errors.append(error)
        return batch.rejects.errors

    def _unfinished_as(self, opened: OpenedFile) -> str | None:
        """An identical file of this load. Raises if one from outside it is partly delivered."""
        content, file = opened.start.content or b"", opened.download.file
        if earlier := self._contents.get(content):
            return earlier
        path, state = self._context.states.unfinished_with(content) or (file.path, opened.start)
        if path != file.path and state.status == "partial":
            raise WaitingForIdenticalError(path)
        if path != file.path and (state.is_begun or state.is_unconfirmed):
            raise InvalidRecordError(f"{WaitingForIdenticalError(path)}; retry that file")
        self._contents[content] = file.name
        return None
