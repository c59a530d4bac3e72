"""Uploads one file straight to its final name, for `rename: false`."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from ...errors import NameTakenError, RemoteError, ServerRefusalError, SftpostError
from ...journal.schema import Presence
from ...remote.refusals import RemoteExistsError
from ...remote.upload_session import UploadSession
from ..upload import FileStatus, Upload
from .directory import RemoteDirectory
from .hints import NAME_MAY_BE_TAKEN
from .orphans import Orphans


@dataclass
class DirectUpload:
    """The state of one file across its attempts. `AtomicUpload` inherits the checks of names."""

    upload: Upload
    _directory: RemoteDirectory
    _orphans: Orphans
    _control_path: str | None
    """The path of the control file that will follow this file, unless its name is random."""
    replaces = False
    opened = False
    """Whether the server has confirmed an open, in any attempt."""
    _is_written = False

    async def attempt(self, session: UploadSession) -> None:
        if not self._is_written:
            await self._write(session)
            self._is_written = self.upload.intent.is_keyed
        if self._is_written:  # a process that took over may have removed the unfinished file
            await self.upload.intent.confirm()
        self._mark_landed(may_delete=True)

    async def _write(self, session: UploadSession) -> None:
        upload = self.upload
        may_be_taken = not (upload.name_is_random or self.replaces)
        exclusive = may_be_taken and not await self._created_earlier(session)
        if exclusive or (upload.name_is_random and not self.opened):
            await self._check_names_are_free(session)
        await upload.record_intent(upload.path)
        if self.replaces and self._control_path:
            await self._remove_old_control_file(session, self._control_path)
        if self.opened:  # some servers take a file when its connection ends
            upload.resends, upload.intent.entry.decided = upload.resends + 1, "resend"
        status_before, upload.status = upload.status, FileStatus.UNKNOWN
        try:
            handle = await self._directory.create(session, upload.path, exclusive=exclusive)
        except ServerRefusalError as error:
            upload.status = status_before
            if exclusive and await self._name_may_be_taken(session, error):
                raise error.with_hint(NAME_MAY_BE_TAKEN) from None
            raise
        self.opened = True
        await self._directory.write(session, handle, upload.path, self._read_body(session))

    async def clean_up(self, session: UploadSession | None) -> None:
        """Removes what failed attempts left. Without a session, that is left to a later one."""
        upload = self.upload
        if self.opened and not self._is_written and session and await self._take_back(session):
            return
        if (
            upload.status is FileStatus.UNKNOWN
            and upload.name_is_random
            and not upload.intent.is_keyed
        ):
            # A client's name is never removed later: by then an acknowledged file could have it.
            self._orphans.track(upload.path, certain=self.opened, remove=True)
            upload.intent.close(Presence.UNCONFIRMED)
        upload.intent.end(may_have_landed=upload.status is FileStatus.UNKNOWN)

    async def _take_back(self, session: UploadSession) -> bool:
        """Removes the file, unless another process may have found it complete."""
        upload = self.upload
        upload.intent.entry.decided = "resend"  # the partner may have read it
        if not (
            await upload.intent.withdraw()
            and await self._directory.try_remove(session, upload.path)
        ):
            return False
        if not upload.intent.entry.intent.has_landed:
            upload.intent.close(Presence.ABSENT)
        upload.status = FileStatus.ABSENT
        return True

    def _mark_landed(self, *, may_delete: bool) -> None:
        """Deleting a replacement would not bring the old file back."""
        self.upload.mark_landed(may_delete=may_delete and not self.replaces)

    async def _remove_old_control_file(self, session: UploadSession, path: str) -> None:
        try:
            await session.remove(self._directory.remote(path))
        except ServerRefusalError as error:
            if not await self._directory.is_gone(session, path, error):
                hint = "With rename: false, an old control file must be deleted before the upload"
                raise error.with_hint(hint) from None

    async def _read_body(self, session: UploadSession) -> AsyncIterator[bytes]:
        """If the body fails, removes the file before the close, at which a server may import it."""
        try:
            async for chunk in self.upload.body.read():
                yield chunk
        except SftpostError:
            if await self._take_back(session):
                self.opened = False
            raise

    async def _created_earlier(self, session: UploadSession) -> bool:
        """Whether an earlier attempt made the file. An open with no response leaves it empty."""
        if self.opened or self.upload.status is FileStatus.ABSENT:
            return self.opened
        try:
            return (await session.stat(self._directory.remote(self.upload.path))).size == 0
        except ServerRefusalError:
            return False

    async def _check_names_are_free(self, session: UploadSession) -> None:
        """Checks the control file's name too, as an old one would mark the new file complete."""
        await self._check_name_is_free(session)
        await self._check_control_name_is_free(session)

    async def _check_name_is_free(self, session: UploadSession) -> None:
        if not self.upload.name_is_random:
            await self._raise_if_taken(session, self.upload.path)

    async def _check_control_name_is_free(self, session: UploadSession) -> None:
        if self._control_path:
            await self._raise_if_taken(session, self._control_path)

    async def _raise_if_taken(self, session: UploadSession, path: str) -> None:
        if not self.replaces and await self._directory.exists(session, path):
            raise name_taken(path)

    async def _name_may_be_taken(self, session: UploadSession, refusal: RemoteError) -> bool:
        """Raises if the name is taken. True if that may explain `refusal`, but we cannot check."""
        upload = self.upload
        if upload.name_is_random:
            return False
        taken = await self._directory.exists(session, upload.path)
        # After an open with no response, the file that exists may be our own empty one.
        if taken or (isinstance(refusal, RemoteExistsError) and upload.status is FileStatus.ABSENT):
            raise name_taken(upload.path)
        return taken is None and not refusal.permanent


def name_taken(path: str) -> NameTakenError:
    return NameTakenError(
        f"the file {path} exists, and is never replaced unless ifExists is replace"
    )
