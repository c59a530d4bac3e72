"""Uploads one file under a temporary name, and renames it to its final name.

Invariants:
- The rename is sent only after the server has confirmed every write, the sync and the close,
  and the journal has committed the intent.
- While the intent is open, its temporary file is not removed: it proves that no rename has run.
- The file counts as landed only on evidence: a confirmed rename, or our file under the final name.
  A temporary file that is gone proves nothing, as servers also discard uploads and lose folders.
- Without evidence, `ifUnconfirmed` decides. Only `resend` uploads a file whose rename was sent.
- Each upload has its own temporary name, so a late request from a dead connection harms nothing.
"""

import asyncio
import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...remote.refusals import RemoteNotFoundError, RemotePermissionError, RemoteUnsupportedError
from ...remote.upload_session import UploadSession
from ..upload import FileStatus
from .direct_upload import DirectUpload, name_taken
from .directory import RemoteDirectory
from .hints import NAME_MAY_BE_TAKEN, TEMPORARY_FILE_TAKEN

_MAX_RENAME_REFUSALS = 3
_ASK_THE_PARTNER = (
    "Ask the partner whether it arrived before you send it again, as ifUnconfirmed is fail"
)


class UnconfirmedError(ServerRefusalError):
    """A rename may have worked, and nothing on the server shows whether it did."""

    def __init__(self, directory: RemoteDirectory, path: str, reason: str) -> None:
        message = f"renaming {directory.remote(path)}: {reason}. It may have landed"
        if directory.settings.if_unconfirmed == "fail":
            super().__init__(f"{message}. {_ASK_THE_PARTNER}", Cause.UNCONFIRMED, permanent=True)
        else:
            super().__init__(message, Cause.SERVER, permanent=True)


class Phase(Enum):
    """How far a temporary file has got."""

    OPENING = auto()
    """The open has been sent, so the file may exist."""
    WRITING = auto()
    CLOSED = auto()
    """The file is complete, and no rename of it can have taken effect."""
    RENAMING = auto()
    """A rename has been sent, and may have taken effect or may yet."""
    RENAMED = auto()
    """The server has confirmed a rename."""


@dataclass
class TemporaryFile:
    """One upload of a file's bytes."""

    path: str
    session: UploadSession
    """The session that wrote it."""
    phase: Phase = Phase.OPENING
    sweepable_at: float = math.inf
    """From then on, a sweep may have removed it."""


@dataclass
class AtomicUpload(DirectUpload):
    """The state of one file across its attempts, so that a retry continues where the last ended."""

    _data_resend: DirectUpload | None = None
    """For a control file: uploads its data file again, should that have been lost with it."""

    def __post_init__(self) -> None:
        self._now = asyncio.get_running_loop().time
        self._temporary: TemporaryFile | None = None
        self._resending = False
        """Whether a rename of an earlier temporary file may have taken effect."""
        self._name_was_free = self.upload.name_is_random
        """Whether the final name is random, or was seen to be free before the first rename."""
        self._rename_refusals = 0
        self._tried_another_name = False

    async def write_early(self, session: UploadSession) -> None:
        """Writes the temporary file while the body arrives. `attempt` renames it later."""
        await self._check_names_are_free(session)
        async with session.room_for_stream() as has_room:
            if has_room:
                await self._write_temporary_file(session)

    async def attempt(self, session: UploadSession) -> None:
        while not await self._upload_and_rename(session):
            self._temporary, self._resending = None, True
        confirmed = self._temporary and self._temporary.phase is Phase.RENAMED
        # Deleting the file would not undo an earlier copy. Under a client's name, and with no
        # confirmed rename, it could also be another writer's file.
        may_delete = not self._resending and (confirmed or self.upload.name_is_random)
        self._mark_landed(may_delete=may_delete)

    async def clean_up(self, session: UploadSession | None) -> None:
        intent, file = self.upload.intent, self._temporary
        if self._data_resend and self._data_resend.opened:
            await self._data_resend.clean_up(session)
        if self.upload.status is FileStatus.UNKNOWN or (intent.is_keyed and not session):
            intent.end(may_have_landed=bool(intent.temporary))
        if await intent.withdraw() or (file and file.path != intent.temporary):
            await self._remove_temporary_file(session)
        self._temporary = None

    async def _remove_temporary_file(self, session: UploadSession | None) -> None:
        if file := self._temporary:
            certain = file.phase in (Phase.WRITING, Phase.CLOSED)
            await self._orphans.discard(session, file.path, certain=certain)
            self._temporary = None

    async def _upload_and_rename(self, session: UploadSession) -> bool:
        """Returns True if the file has landed, and False if it has to be sent again.

        `_rename`, `_after_*`, `_decide_without_evidence` and `_try_another_name` return the same.
        """
        if (file := self._temporary) is None:
            if self._resending:
                if await self._is_in_place(session, temporary_is_gone=True):
                    return True
                await self._resend_data_file_if_gone(session)
            await self._check_names_are_free(session)
            file = await self._write_temporary_file(session)
        elif self.upload.status is FileStatus.ABSENT:
            await self._check_control_name_is_free(session)  # it may have been taken since
        return await self._check_and_rename(session, file)

    async def _check_and_rename(self, session: UploadSession, file: TemporaryFile) -> bool:
        if not self.upload.name_is_random:
            taken = await self._directory.exists(session, self.upload.path)
            if taken:
                return await self._after_finding_name_taken(session, file)
            if self.upload.status is FileStatus.ABSENT:
                self._name_was_free = taken is False
        return await self._rename(session, file)

    async def _resend_data_file_if_gone(self, session: UploadSession) -> None:
        """A control file without its data file would start a load of nothing."""
        if data := self._data_resend:
            if data.opened or await self._directory.exists(session, data.upload.path) is False:
                await data.attempt(session)
            self._data_resend = None

    async def _write_temporary_file(self, session: UploadSession) -> TemporaryFile:
        directory, upload = self._directory, self.upload
        self._temporary = file = TemporaryFile(directory.temporary_path(upload.path), session)
        self._orphans.in_use[file.path] = file
        try:
            handle = await directory.create(session, file.path)
            self.opened, file.phase = True, Phase.WRITING
            # A sweep counts a file's age from its last write, so none removes it before this time.
            file.sweepable_at = self._now() + directory.settings.orphan_age
            if not self._resending:
                upload.record_intent_early(file.path)
            await directory.write(session, handle, upload.path, upload.body.read())
        except RemoteError as error:
            if file.phase is Phase.WRITING or isinstance(error, ConnectionLostError):
                await self._remove_temporary_file(session)
            self._temporary = None
            raise
        file.phase = Phase.CLOSED
        upload.resends += self._resending
        return file

    async def _rename(self, session: UploadSession, file: TemporaryFile) -> bool:
        directory, upload = self._directory, self.upload
        upload.intent.entry.intent.may_assume = True
        await upload.record_intent(file.path)
        is_repeat = file.phase is Phase.RENAMING
        file.phase, upload.status = Phase.RENAMING, FileStatus.UNKNOWN
        may_replace = upload.name_is_random or self.replaces
        rename = partial(directory.rename, session, file.path, upload.path, may_replace=may_replace)
        try:
            if directory.settings.temp_directory:
                await directory.with_folders(session, upload.path, rename)
            else:
                await rename()
        except ServerRefusalError as error:
            return await self._after_refusal(session, file, error, is_repeat=is_repeat)
        directory.has_renamed, file.phase = True, Phase.RENAMED
        return True

    async def _after_finding_name_taken(self, session: UploadSession, file: TemporaryFile) -> bool:
        """The client's name exists, perhaps through an earlier rename of ours."""
        if self.upload.status is FileStatus.UNKNOWN:
            gone = await self._directory.exists(session, file.path) is False
            if await self._is_in_place(session, temporary_is_gone=gone):
                return True
            if gone and file.phase is Phase.RENAMING:
                return await self._decide_without_evidence(session, file, may_assume=True)
        raise name_taken(self.upload.path)

    async def _after_refusal(
        self, session: UploadSession, file: TemporaryFile, error: RemoteError, *, is_repeat: bool
    ) -> bool:
        """The server refused a rename, which can also mean that an earlier one took effect."""
        two_folders = bool(self._directory.settings.temp_directory)
        # Within one folder, "not found" means that the temporary file or the folder is gone.
        not_found = isinstance(error, RemoteNotFoundError) and not two_folders
        still_there = False if not_found else await self._directory.exists(session, file.path)
        gone = still_there is False
        may_have_landed = gone or is_repeat or self._resending
        if may_have_landed and await self._is_in_place(session, temporary_is_gone=gone):
            return True
        if gone and (is_repeat or session is not file.session):
            return await self._decide_without_evidence(session, file, may_assume=is_repeat)
        if gone:
            self.upload.intent.entry.intent.may_assume = False
            message = f"{error}: something took the temporary file before it was renamed"
            message = f"{message}. {TEMPORARY_FILE_TAKEN}"
            raise ServerRefusalError(message, Cause.SERVER, permanent=True)
        if is_repeat and two_folders and still_there is None:
            self.upload.intent.entry.intent.may_assume = False
            await self.upload.intent.confirm()
            if await self._directory.withdraw(session, file.path):  # the account may not delete
                file.path = self._directory.withdrawn_path(file.path)
            await self._remove_temporary_file(session)
            return await self._decide_without_evidence(session, file, may_assume=False)
        if not is_repeat:
            file.phase = Phase.CLOSED
        if not may_have_landed:
            self.upload.status = FileStatus.ABSENT
        return await self._after_name_refused(session, file, error)

    async def _after_name_refused(
        self, session: UploadSession, file: TemporaryFile, error: RemoteError
    ) -> bool:
        """The temporary file is still there, so another file may have the name."""
        if self.upload.status is FileStatus.UNKNOWN:
            await self._check_name_is_free(session)
        elif await self._name_may_be_taken(session, error):
            return await self._try_another_name(session, file, error)
        raise self._rename_error(error)

    async def _is_in_place(self, session: UploadSession, *, temporary_is_gone: bool) -> bool:
        """Whether the final name holds our file. If so, a leftover temporary file is removed."""
        upload, was_free = self.upload, temporary_is_gone and self._name_was_free
        if not await self._directory.holds(
            session, upload.file, upload.body.size, upload.body.sha256, was_free=was_free
        ):
            return False
        if not upload.name_is_random:  # it may be a repeat's, from a process that took over
            await upload.intent.confirm()
        if not temporary_is_gone:  # a rename by link and unlink stopped halfway
            await self._remove_temporary_file(session)
        return True

    async def _decide_without_evidence(
        self, session: UploadSession, file: TemporaryFile, *, may_assume: bool
    ) -> bool:
        """Applies `ifUnconfirmed`. `may_assume` says that a rename of `file` got no response."""
        choice, intent = self._directory.settings.if_unconfirmed, self.upload.intent
        if intent.is_keyed:  # it hides both names, and the settling can wait for it
            await self._directory.raise_if_missing(session)
        intent.entry.intent.may_assume = may_assume = may_assume and self._now() < file.sweepable_at
        is_ours = await intent.confirm()  # a process that takes over moves the temporary file
        if choice == "resend" or (choice == "assumeLanded" and may_assume and is_ours):
            intent.entry.decided = choice
            return choice == "assumeLanded"
        reason = "the connection broke, and the file cannot be found under either of its names"
        raise UnconfirmedError(self._directory, self.upload.path, reason)

    async def _try_another_name(
        self, session: UploadSession, file: TemporaryFile, refusal: RemoteError
    ) -> bool:
        """For an account that may not stat or list: finds out whether the client's name is taken.

        The name is taken if a rename to a new temporary name works, and the final one fails again.
        """
        directory = self._directory
        if self._tried_another_name:
            raise name_taken(self.upload.path)
        if directory.settings.temp_directory and not directory.has_renamed:
            # The test would prove nothing, as the server may refuse every move out of that folder.
            raise self._rename_error(refusal.with_hint(NAME_MAY_BE_TAKEN))
        other = directory.temporary_path(self.upload.path)
        await self.upload.record_intent(None)
        try:
            await session.rename(directory.remote(file.path), directory.remote(other))
        except ServerRefusalError:
            raise self._rename_error(refusal) from None
        except ConnectionLostError:
            await self._orphans.discard(None, other, certain=False)
            await self._remove_temporary_file(None)
            raise
        file.path, self._tried_another_name = other, True
        return await self._rename(session, file)

    def _rename_error(self, refusal: RemoteError) -> RemoteError:
        """Adds the hint to a refused rename, and decides whether it is permanent."""
        directory, hints, path = self._directory, self._directory.hints, self.upload.path
        if isinstance(refusal, RemoteNotFoundError):
            return hints.for_path(refusal, path)
        self._rename_refusals += 1
        persists = refusal.permanent or self._rename_refusals >= _MAX_RENAME_REFUSALS
        if self._resending and persists:
            reason = (
                "the connection broke, and the server now refuses the name, as if it were taken"
            )
            return UnconfirmedError(directory, path, reason)
        if isinstance(refusal, RemotePermissionError):
            return hints.for_path(refusal, path).with_hint(hints.cannot_rename)
        # A server that cannot rename often says only "failure", as it does for a transient error.
        never_worked = persists and not directory.has_renamed
        permanent = never_worked or isinstance(refusal, RemoteUnsupportedError)
        return refusal.with_hint(hints.cannot_rename, permanent=permanent)
