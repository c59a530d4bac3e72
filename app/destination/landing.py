"""One file's way to its final name. What it has achieved survives a retry.

Invariants:
- The rename is sent only after every write, the sync and the close were answered with success.
- Once a rename has gone unanswered, the file is never uploaded again.
- Each upload has its own temporary name, so a late request from a dead connection harms nothing.
"""

from functools import partial

from ..config.values import MIB
from ..errors import Cause, NameTakenError, RemoteError
from ..remote.base import DeniedError, MissingError, UnableError
from ..remote.sftp import Handle, SftpSession
from .lander import Parcel
from .ledger import Fate
from .orphans import Orphans
from .site import Site

NO_RENAME_REMEDY = "If the server cannot rename, set rename: false"
_RENAME_REFUSALS = 3


class Landing:
    """Straight to the final name, for `rename: false`; the base of `RenamedLanding`."""

    def __init__(self, parcel: Parcel, site: Site, orphans: Orphans) -> None:
        self.parcel = parcel
        self.opened = False
        """Whether the server has answered an open, in any attempt."""
        self._site = site
        self._orphans = orphans

    async def attempt(self, session: SftpSession) -> None:
        parcel = self.parcel
        fresh = parcel.fate is Fate.ABSENT
        if fresh:
            await self._refuse_if_taken(session)
        try:
            handle = await self._create(session, parcel.path, exclusive=parcel.named and fresh)
        except RemoteError as error:
            if error.unanswered:
                parcel.fate = Fate.UNKNOWN
            elif fresh:
                await self._refuse_if_taken(session)
            raise
        parcel.fate = Fate.UNKNOWN
        await self._fill(session, handle)
        parcel.fate = Fate.LANDED

    async def give_up(self, session: SftpSession | None) -> None:
        """Cleans up, as far as `session` allows."""
        if self.opened and session and await self._site.try_remove(session, self.parcel.path):
            self.parcel.fate = Fate.ABSENT

    async def _create(self, session: SftpSession, path: str, *, exclusive: bool = False) -> Handle:
        create = partial(session.create, self._site.remote(path), exclusive=exclusive)
        try:
            handle = await self._site.in_folder(session, path, create)
        except RemoteError as error:
            raise self._site.with_remedy(error, path) from None
        self.opened = True
        return handle

    async def _fill(self, session: SftpSession, handle: Handle) -> None:
        try:
            window = self._site.settings.in_flight * MIB
            await session.fill(handle, self.parcel.content.chunks, window)
        except RemoteError as error:
            if error.cause is Cause.SERVER:
                raise error.advising("Check the server's free space and quota") from None
            raise self._site.with_remedy(error, self.parcel.path) from None

    async def _is_taken(self, session: SftpSession) -> bool:
        return self.parcel.named and bool(await self._site.exists(session, self.parcel.path))

    async def _refuse_if_taken(self, session: SftpSession) -> None:
        if await self._is_taken(session):
            raise self._name_taken()

    def _name_taken(self) -> NameTakenError:
        return NameTakenError(f"the file {self.parcel.path} exists, and is never replaced")


class RenamedLanding(Landing):
    """Under a hidden name, then renamed."""

    def __init__(self, parcel: Parcel, site: Site, orphans: Orphans) -> None:
        super().__init__(parcel, site, orphans)
        self._written: str | None = None
        """The temporary file, once it is whole."""
        self._spoiled: str | None = None
        self._refusals = 0

    async def attempt(self, session: SftpSession) -> None:
        if self._written is None:
            await self._refuse_if_taken(session)
            self._written = await self._upload(session)
        if self.parcel.fate is Fate.UNKNOWN:
            await self._rename_again(session, self._written)
        else:
            await self._refuse_if_taken(session)
            await self._rename(session, self._written)
        self.parcel.fate = Fate.LANDED

    async def give_up(self, session: SftpSession | None) -> None:
        if self._written:
            certain = self.parcel.fate is Fate.ABSENT
            await self._orphans.discard(session, self._written, certain=certain)

    async def _upload(self, session: SftpSession) -> str:
        if self._spoiled:
            await self._orphans.remove(session, self._spoiled)
        path = self._site.temporary(self.parcel.path)
        handle = None
        try:
            handle = await self._create(session, path)
            await self._fill(session, handle)
        except RemoteError as error:
            if handle or error.unanswered:
                self._spoiled = path
                await self._orphans.discard(session, path, certain=handle is not None)
            raise
        return path

    async def _rename(self, session: SftpSession, temporary: str) -> None:
        self.parcel.fate = Fate.UNKNOWN
        try:
            await self._send_rename(session, temporary)
        except RemoteError as error:
            if error.unanswered:
                raise
            if isinstance(error, MissingError):
                raise await self._vanished(session, temporary, error) from None
            self.parcel.fate = Fate.ABSENT
            await self._refuse_if_taken(session)
            raise self._refused(error) from None

    async def _rename_again(self, session: SftpSession, temporary: str) -> None:
        """Finds out what became of a rename whose answer was lost."""
        if await self._is_taken(session):
            if await self._site.exists(session, temporary):
                raise self._name_taken()
            return
        try:
            await self._send_rename(session, temporary)
        except RemoteError as error:
            if error.unanswered:
                raise
            if not await self._was_renamed(session, temporary, error):
                raise self._refused(error) from None

    async def _was_renamed(self, session: SftpSession, temporary: str, error: RemoteError) -> bool:
        # In one folder, "not found" can only mean the temporary file.
        if isinstance(error, MissingError) and not self._site.settings.temp_directory:
            return True
        if await self._site.exists(session, temporary) is False:
            return True
        # A server that renames by link and unlink can die between the two.
        if not self.parcel.named and await self._site.exists(session, self.parcel.path):
            await self._orphans.discard(session, temporary, certain=False)
            return True
        return False

    async def _send_rename(self, session: SftpSession, temporary: str) -> None:
        site = self._site
        rename = partial(session.rename, site.remote(temporary), site.remote(self.parcel.path))
        if site.settings.temp_directory:
            await site.in_folder(session, self.parcel.path, rename)
        else:
            await rename()
        site.has_renamed = True

    async def _vanished(self, session: SftpSession, path: str, error: RemoteError) -> RemoteError:
        self.parcel.fate = Fate.ABSENT  # while we look: a retry must not take this for a landing
        if self._site.settings.temp_directory and await self._site.exists(session, path):
            return self._site.with_remedy(error, self.parcel.path)
        self.parcel.fate = Fate.UNKNOWN
        return RemoteError(
            f"{error}: something took the temporary file before it was renamed. If the partner "
            "collects hidden files too, set tempDirectory; if the server takes a file when it "
            "is closed, set rename: false",
            Cause.SERVER,
            permanent=True,
        )

    def _refused(self, error: RemoteError) -> RemoteError:
        if isinstance(error, DeniedError):
            return self._site.with_remedy(error, self.parcel.path).advising(NO_RENAME_REMEDY)
        # Servers that cannot rename often answer only "failure", as a passing fault does.
        self._refusals += 1
        never = self._refusals >= _RENAME_REFUSALS and not self._site.has_renamed
        return error.advising(NO_RENAME_REMEDY, permanent=never or isinstance(error, UnableError))
