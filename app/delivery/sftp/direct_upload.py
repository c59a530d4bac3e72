"""Uploads one file straight to its final name. What it has achieved survives a retry."""

from functools import partial

from ...errors import ConnectionLostError, NameTakenError, RemoteError
from ...remote.base import RemoteExistsError
from ...remote.sftp.session import SftpSession, UploadHandle
from ...units import MIB
from ..uploader import FileStatus, Upload
from .directory import RemoteDirectory
from .orphans import Orphans

PERHAPS_TAKEN = "A file of that name may exist, but the account may not look"


class DirectUpload:
    """Straight to the final name, for `rename: false`; the base of `RenamedLanding`."""

    def __init__(self, parcel: Upload, site: RemoteDirectory, orphans: Orphans) -> None:
        self.parcel = parcel
        self.opened = False
        """Whether the server has answered an open, in any attempt."""
        self._site = site
        self._orphans = orphans

    async def attempt(self, session: SftpSession) -> None:
        parcel = self.parcel
        exclusive = parcel.named and not await self._is_ours(session)
        if exclusive:
            await self._check_names(session)
        parcel.resends += self.opened  # some servers take a file when its connection ends
        before, parcel.fate = parcel.fate, FileStatus.UNKNOWN
        try:
            handle = await self._create(session, parcel.path, exclusive=exclusive)
        except RemoteError as error:
            if not isinstance(error, ConnectionLostError):
                parcel.fate = before
                if exclusive and await self._may_be_taken(session, error):
                    raise error.with_hint(PERHAPS_TAKEN) from None
            raise
        await self._fill(session, handle)
        parcel.fate = FileStatus.LANDED

    async def give_up(self, session: SftpSession | None) -> None:
        """Cleans up, as far as `session` allows. With None, it does not wait."""
        parcel = self.parcel
        if self.opened and session and await self._site.try_remove(session, parcel.path):
            parcel.fate = FileStatus.ABSENT
        elif parcel.fate is FileStatus.UNKNOWN and not parcel.named:
            # By a later connection, a caller's name could belong to an acknowledged file.
            self._orphans.track(parcel.path, certain=self.opened, remove=True)

    async def _is_ours(self, session: SftpSession) -> bool:
        """Whether an earlier attempt made the file. An unanswered open leaves an empty one."""
        if self.opened or self.parcel.fate is FileStatus.ABSENT:
            return self.opened
        try:
            return (await session.stat(self._site.remote(self.parcel.path))).size == 0
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            return False

    async def _create(
        self, session: SftpSession, path: str, *, exclusive: bool = False
    ) -> UploadHandle:
        create = partial(session.create, self._site.remote(path), exclusive=exclusive)
        try:
            handle = await self._site.in_folder(session, path, create)
        except RemoteError as error:
            raise self._site.with_remedy(error, path) from None
        self.opened = True
        return handle

    async def _fill(self, session: SftpSession, handle: UploadHandle) -> None:
        try:
            window = self._site.settings.in_flight * MIB
            await session.write_and_close(handle, self.parcel.content.chunks, window)
        except RemoteError as error:
            raise self._site.with_write_remedy(error, self.parcel.path) from None

    async def _check_names(self, session: SftpSession) -> None:
        """An old control file would vouch for the new data file, so its name must be free too."""
        await self._refuse_if_taken(session)
        control = self.parcel.control_path
        if self.parcel.named and control and await self._site.exists(session, control):
            raise name_taken(control)

    async def _refuse_if_taken(self, session: SftpSession) -> None:
        if self.parcel.named and await self._site.exists(session, self.parcel.path):
            raise name_taken(self.parcel.path)

    async def _may_be_taken(self, session: SftpSession, refusal: RemoteError) -> bool:
        """Raises if the name is taken. True if that could be the reason, but we may not look."""
        if not self.parcel.named:
            return False
        taken = await self._site.exists(session, self.parcel.path)
        # After an unanswered open, the file that exists may be our own empty one.
        if taken or (
            isinstance(refusal, RemoteExistsError) and self.parcel.fate is FileStatus.ABSENT
        ):
            raise name_taken(self.parcel.path)
        return taken is None and not refusal.permanent


def name_taken(path: str) -> NameTakenError:
    return NameTakenError(f"the file {path} exists, and is never replaced")
