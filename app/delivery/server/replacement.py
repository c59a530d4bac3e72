"""`ifExists: replace`: gives a new file the name of an old one, or puts the old one back.

Invariants:
- The old file is touched only when the new one is complete under its temporary name.
- It is moved aside only if the server cannot replace in one step, and removed only when another
  file has or has had its name.
- The old control file is moved aside first, so it never describes the new data.
- A rename that got no response may still run. Before the next upload of that name is renamed, its
  temporary file is moved, so that it cannot replace the newer file.
"""

import asyncio
import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from ...errors import ConnectionLostError, NameTakenError, RemoteError, ServerRefusalError
from ...remote.filesystem import EntryType
from ...remote.reconnect import ReconnectingSession
from ...remote.refusals import RemoteNotFoundError, RemoteUnsupportedError
from ...remote.upload_session import UploadSession
from ..upload import FileStatus
from .atomic_upload import AtomicUpload, Phase, TemporaryFile
from .directory import RemoteDirectory
from .orphans import Orphans

LATE_SECS = 600.0
"""A request that got no response is taken to run within this time, or never."""
_SETTLE_EVERY_SECS = 5.0
_REFUSALS_BEFORE_MOVING = 3
"""Fewer could be a passing fault of a server that can replace in one step."""


def _now() -> float:
    return asyncio.get_running_loop().time()


@dataclass
class _OldFile:
    """A file that makes way for its replacement."""

    directory: RemoteDirectory
    orphans: Orphans
    path: str
    aside: str
    moved: bool | None = False
    """None while a move has no response."""
    may_move_until: float = -math.inf

    async def move_aside(self, session: UploadSession) -> None:
        is_repeat, self.moved = self.moved is None, None
        self.orphans.replaced.pop(self.path, None)
        try:
            await session.rename(*map(self.directory.remote, (self.path, self.aside)))
        except ConnectionLostError:
            self.may_move_until = _now() + LATE_SECS
            raise
        except ServerRefusalError as error:
            is_gone = await self.directory.is_gone(session, self.path, error)
            is_aside = await self.directory.exists(session, self.aside)
            if not (is_aside or is_gone):
                raise error.with_hint("The old file was to make way for the new one") from None
            self.moved = is_repeat if is_aside is None else is_aside
        else:
            self.moved = True

    async def settle(self, session: UploadSession, *, restore: bool) -> bool:
        """Removes the file or puts it back. Returns whether it went back under its name."""
        may_move = _now() < self.may_move_until
        if self.moved and not restore:
            if not may_move:  # until then it stays, as most servers refuse a move onto it
                await self.orphans.discard(session, self.aside, certain=True)
                self.moved = False
            return False
        if self.moved is False and not may_move:
            return False
        restored = await self.orphans.put_back(session, self.aside, self.path)
        self.moved = False
        return restored

    @property
    def is_settled(self) -> bool:
        return self.moved is False and _now() >= self.may_move_until


@dataclass(eq=False)
class Replacement:
    """What one delivery has moved or may still rename. It outlives the delivery if that failed."""

    directory: RemoteDirectory
    orphans: Orphans
    names: set[str]
    old_files: dict[str, _OldFile] = field(default_factory=dict)
    """By path. The data file's comes first."""
    unanswered: dict[str, float] = field(default_factory=dict)
    """Temporary files whose rename got no response, and until when it may still run."""
    left_open: set[str | None] = field(default_factory=set)
    """Temporary files that whoever settles the intent needs to find."""
    status: FileStatus = FileStatus.ABSENT
    """The new data file's, once the delivery has ended."""
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def old_file(self, path: str, temporary: TemporaryFile) -> _OldFile:
        if path not in self.old_files:
            aside = self.directory.aside_path(path, temporary.path)
            self.old_files[path] = _OldFile(self.directory, self.orphans, path, aside)
        return self.old_files[path]

    @property
    def is_settled(self) -> bool:
        return not self.unanswered and all(old.is_settled for old in self.old_files.values())

    async def settle(self, session: UploadSession) -> None:
        async with self._lock:
            for path, until in list(self.unanswered.items()):
                if await self._disarm(session, path, until) and self.status is FileStatus.UNKNOWN:
                    self.status = FileStatus.ABSENT
                del self.unanswered[path]
            for number, old in enumerate(self.old_files.values()):
                # An old control file goes back only beside the old data.
                may_be_missing = self.status is FileStatus.UNKNOWN and not number
                restore = self.status is FileStatus.ABSENT or may_be_missing
                if await old.settle(session, restore=restore) and may_be_missing:
                    self.status = FileStatus.ABSENT

    async def _disarm(self, session: UploadSession, path: str, until: float) -> bool:
        """Takes the temporary file away from its rename. Returns whether it was still there."""
        directory = self.directory
        try:
            was_there = await directory.withdraw(session, path)
        except ServerRefusalError:
            if _now() < until:
                raise
            self.orphans.track(path, certain=False, remove=True)
            return False
        if was_there and path not in self.left_open:
            await self.orphans.discard(session, directory.withdrawn_path(path), certain=True)
        return was_there


class Replacements:
    """One destination's replacements that have ended and are not settled yet."""

    def __init__(self) -> None:
        self._unsettled: dict[Replacement, float] = {}
        self._added = asyncio.Event()

    async def end(self, replacement: Replacement, session: UploadSession | None) -> None:
        """Settles it now if there is a session, and else leaves it to `settle`."""
        try:
            if session and not replacement.is_settled:
                with suppress(RemoteError):
                    await replacement.settle(session)
        finally:
            if not replacement.is_settled:
                self._unsettled[replacement] = _now() + replacement.directory.settings.orphan_age
                self._added.set()

    def shares_a_name(self, names: set[str]) -> bool:
        return any(names & replacement.names for replacement in self._unsettled)

    async def keep_settling(self, connection: ReconnectingSession[UploadSession]) -> None:
        """Tries again every 5 s while any is left. Runs until it is cancelled."""
        while await self._added.wait():
            self._added.clear()
            while self._unsettled:
                await asyncio.sleep(_SETTLE_EVERY_SECS)
                if session := connection.current:
                    await self.settle(session)

    async def settle(self, session: UploadSession, names: set[str] | None = None) -> None:
        """With `names`, settles those that share one, and raises if that fails. Else tries all."""
        for replacement, left_to_sweep_at in list(self._unsettled.items()):
            if names is None or names & replacement.names:
                with suppress(RemoteError) if names is None else nullcontext():
                    if _now() < left_to_sweep_at:
                        await replacement.settle(session)
                if replacement.is_settled or _now() >= left_to_sweep_at:
                    self._unsettled.pop(replacement, None)


@dataclass(kw_only=True)
class ReplacingUpload(AtomicUpload):
    """An `AtomicUpload` whose name may be taken. Its file is never deleted once it has landed."""

    replacement: Replacement
    earlier: Replacements
    _name_refusals: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.replaces, self._name_was_free = True, False

    async def clean_up(self, session: UploadSession | None) -> None:
        if self._temporary and self._temporary.path in self.replacement.unanswered:
            self._temporary = None  # `Replacement.settle` learns from moving it
        try:
            await super().clean_up(session)
        finally:
            if self.upload.intent.entry.released:
                self.replacement.left_open.add(self.upload.intent.temporary)

    async def _check_and_rename(self, session: UploadSession, file: TemporaryFile) -> bool:
        await self.earlier.settle(session, self.replacement.names)
        if self._control_path or self.replacement.old_files:  # a file may be moved aside
            await self.upload.record_intent(file.path)
        old = self.replacement.old_file(self.upload.path, file)
        if self._control_path and file.phase is Phase.CLOSED and not self._resending:
            control = self.replacement.old_file(self._control_path, file)
            if session is not file.session or self._directory.settings.temp_directory:
                await self._directory.raise_if_missing(session)  # it would hide the control file
            await self._move_aside_if_there(session, control)
            if not control.moved and self.earlier.shares_a_name(self.replacement.names):
                # An earlier upload's late move may have just taken it. That upload would put it
                # back beside the new data, so have it put back now.
                await self.earlier.settle(session, self.replacement.names)
                await self._move_aside_if_there(session, control)
        if old.moved is None:
            await old.move_aside(session)
        try:
            return await self._rename(session, file)
        except (ConnectionLostError, asyncio.CancelledError):
            if file.phase is Phase.RENAMING:
                self.replacement.unanswered[file.path] = _now() + LATE_SECS
            raise
        finally:
            if file.phase is Phase.RENAMED:
                self.replacement.unanswered.pop(file.path, None)

    async def _move_aside_if_there(self, session: UploadSession, old: _OldFile) -> None:
        if old.moved is None or (not old.moved and await self._is_file(session, old)):
            await old.move_aside(session)

    async def _is_in_place(self, session: UploadSession, *, temporary_is_gone: bool) -> bool:
        return temporary_is_gone and await super()._is_in_place(session, temporary_is_gone=True)

    async def _after_name_refused(
        self, session: UploadSession, file: TemporaryFile, error: RemoteError
    ) -> bool:
        directory, old = self._directory, self.replacement.old_file(self.upload.path, file)
        has_other_cause = isinstance(error, RemoteNotFoundError | RemoteUnsupportedError)
        if has_other_cause or not await self._is_file(session, old):
            raise self._rename_error(error)
        if directory.posix_rename_works or old.moved:
            raise self._rename_error(error)
        self._name_refusals += 1
        if self._name_refusals > _REFUSALS_BEFORE_MOVING:
            self._name_refusals = 0
            raise self._rename_error(error)
        if directory.replaces_in_two_steps or self._name_refusals == _REFUSALS_BEFORE_MOVING:
            await old.move_aside(session)
        has_landed = await self._rename(session, file)
        directory.replaces_in_two_steps |= bool(has_landed and old.moved)
        return has_landed

    async def _is_file(self, session: UploadSession, old: _OldFile) -> bool:
        """True also if the account may not look. Raises for a folder, which is never moved."""
        entry = await self._directory.stat(session, old.path)
        if entry is None:
            is_folder = await self._directory.takes_files(session, old.path)
        else:
            is_folder = bool(entry and entry.type is EntryType.FOLDER)
        if is_folder:
            raise NameTakenError(f"{old.path} is a folder, and is never replaced")
        return entry is not False
