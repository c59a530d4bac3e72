"""One file's way to its final name. What it has achieved survives a retry.

Invariants:
- The rename is sent only after every write, the sync and the close were answered with success.
- Once a rename has gone unanswered, the file is never uploaded again.
- Each upload has its own temporary name, so a late request from a dead connection harms nothing.
"""

import asyncio
import math
from functools import partial

from ..config.values import MIB
from ..errors import Cause, NameTakenError, RemoteError
from ..remote.base import DeniedError, ExistsError, MissingError, UnableError
from ..remote.sftp import Handle, SftpSession
from .lander import Parcel
from .ledger import Fate
from .orphans import Orphans
from .site import Site

_PERHAPS_TAKEN = "A file of that name may exist, but the account may not look"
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
        exclusive = parcel.named and not await self._is_ours(session)
        if exclusive:
            await self._check_names(session)
        before, parcel.fate = parcel.fate, Fate.UNKNOWN
        try:
            handle = await self._create(session, parcel.path, exclusive=exclusive)
        except RemoteError as error:
            if not error.unanswered:
                parcel.fate = before
                if exclusive and await self._may_be_taken(session, error):
                    raise error.advising(_PERHAPS_TAKEN) from None
            raise
        await self._fill(session, handle)
        parcel.fate = Fate.LANDED

    async def give_up(self, session: SftpSession | None) -> None:
        """Cleans up, as far as `session` allows. With None, it does not wait."""
        parcel = self.parcel
        if self.opened and session and await self._site.try_remove(session, parcel.path):
            parcel.fate = Fate.ABSENT
        elif parcel.fate is Fate.UNKNOWN and not parcel.named:
            # By a later connection, a caller's name could belong to an acknowledged file.
            self._orphans.track(parcel.path, certain=self.opened, remove=True)

    async def _is_ours(self, session: SftpSession) -> bool:
        """Whether an earlier attempt made the file. An unanswered open leaves an empty one."""
        if self.opened or self.parcel.fate is Fate.ABSENT:
            return self.opened
        try:
            return (await session.stat(self._site.remote(self.parcel.path))).size == 0
        except RemoteError as error:
            if error.unanswered:
                raise
            return False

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
            raise self._site.with_write_remedy(error, self.parcel.path) from None

    async def _check_names(self, session: SftpSession) -> None:
        """An old control file would vouch for the new data file, so its name must be free too."""
        await self._refuse_if_taken(session)
        control = self.parcel.control_path
        if self.parcel.named and control and await self._site.exists(session, control):
            raise _name_taken(control)

    async def _is_taken(self, session: SftpSession) -> bool:
        return self.parcel.named and bool(await self._site.exists(session, self.parcel.path))

    async def _refuse_if_taken(self, session: SftpSession) -> None:
        if await self._is_taken(session):
            raise _name_taken(self.parcel.path)

    async def _may_be_taken(self, session: SftpSession, refusal: RemoteError) -> bool:
        """Raises if the name is taken. True if that could be the reason, but we may not look."""
        if not self.parcel.named:
            return False
        taken = await self._site.exists(session, self.parcel.path)
        # After an unanswered open, the file that exists may be our own empty one.
        if taken or (isinstance(refusal, ExistsError) and self.parcel.fate is Fate.ABSENT):
            raise _name_taken(self.parcel.path)
        return taken is None and not refusal.permanent


class RenamedLanding(Landing):
    """Under a hidden name, then renamed."""

    def __init__(self, parcel: Parcel, site: Site, orphans: Orphans) -> None:
        super().__init__(parcel, site, orphans)
        self._clock = asyncio.get_running_loop().time
        self._temporary: str | None = None
        """Our temporary file, if the server may hold one."""
        self._created = False
        self._whole = False
        self._sweepable_at = math.inf
        self._answer_lost = False
        """Whether a rename went unanswered."""
        self._refusals = 0
        self._took_another_name = False

    async def attempt(self, session: SftpSession) -> None:
        if not self._whole:
            await self._check_names(session)
            await self._upload(session)
        assert self._temporary
        if await self._is_taken(session):
            await self._check_that_it_is_ours(session, self._temporary)
        else:
            await self._rename(session, self._temporary)
        self.parcel.fate = Fate.LANDED

    async def give_up(self, session: SftpSession | None) -> None:
        if self._temporary:
            certain = self._created and self.parcel.fate is Fate.ABSENT
            await self._orphans.discard(session, self._temporary, certain=certain)
            self._temporary = None

    async def _upload(self, session: SftpSession) -> None:
        self._temporary = path = self._site.temporary(self.parcel.path)
        self._created = False
        try:
            handle = await self._create(session, path)
            self._created = True
            # A sweep goes by the time of the last write, which is later than this.
            self._sweepable_at = self._clock() + self._site.settings.orphan_age
            await self._fill(session, handle)
        except RemoteError as error:
            if self._created or error.unanswered:
                await self.give_up(session)
            self._temporary = None
            raise
        self._whole = True

    async def _rename(self, session: SftpSession, temporary: str) -> None:
        self.parcel.fate = Fate.UNKNOWN
        try:
            await self._send_rename(session, temporary)
        except RemoteError as error:
            if error.unanswered:
                self._answer_lost = True
                raise
            await self._check_that_it_moved(session, temporary, error)

    async def _check_that_it_is_ours(self, session: SftpSession, temporary: str) -> None:
        """The caller's name is taken, perhaps by an earlier rename of ours."""
        if self.parcel.fate is Fate.ABSENT or await self._site.exists(session, temporary):
            raise _name_taken(self.parcel.path)

    async def _check_that_it_moved(
        self, session: SftpSession, temporary: str, error: RemoteError
    ) -> None:
        """A rename was refused. Raises, unless it or an earlier one took effect after all."""
        site, parcel = self._site, self.parcel
        # In one folder, "not found" can only mean the temporary file.
        missing = isinstance(error, MissingError) and not site.settings.temp_directory
        still_there = False if missing else await site.exists(session, temporary)
        if still_there is None and self._answer_lost and site.settings.temp_directory:
            raise _unconfirmed(site.remote(parcel.path))
        if still_there is False:
            explained = self._answer_lost and self._clock() < self._sweepable_at
            if explained or await site.exists(session, parcel.path):
                return
            raise _vanished(error)
        if not self._answer_lost:
            parcel.fate = Fate.ABSENT
        elif not parcel.named and await site.exists(session, parcel.path):
            # A server that renames by link and unlink can die between the two.
            await self.give_up(session)
            return
        if self._answer_lost:
            await self._refuse_if_taken(session)
        elif await self._may_be_taken(session, error):
            await self._try_another_name(session, temporary, error)
            return
        raise self._refused(error)

    async def _try_another_name(
        self, session: SftpSession, temporary: str, refusal: RemoteError
    ) -> None:
        """A name is taken if the server refuses it both before and after it takes another."""
        site = self._site
        if self._took_another_name:
            raise _name_taken(self.parcel.path)
        if site.settings.temp_directory and not site.has_renamed:
            raise self._refused(refusal.advising(_PERHAPS_TAKEN))  # or no file can leave it
        other = site.temporary(self.parcel.path)
        try:
            await session.rename(site.remote(temporary), site.remote(other))
        except RemoteError as error:
            if not error.unanswered:
                raise self._refused(refusal) from None
            await self._orphans.discard(None, other, certain=False)
            await self.give_up(None)
            self._whole = False
            raise
        self._temporary, self._took_another_name = other, True
        await self._rename(session, other)

    async def _send_rename(self, session: SftpSession, temporary: str) -> None:
        site = self._site
        rename = partial(session.rename, site.remote(temporary), site.remote(self.parcel.path))
        if site.settings.temp_directory:
            await site.in_folder(session, self.parcel.path, rename)
        else:
            await rename()
        site.has_renamed = True

    def _refused(self, error: RemoteError) -> RemoteError:
        if isinstance(error, MissingError):
            return self._site.with_remedy(error, self.parcel.path)
        if isinstance(error, DeniedError):
            return self._site.with_remedy(error, self.parcel.path).advising(
                self._site.rename_remedy
            )
        # Servers that cannot rename often answer only "failure", as a passing fault does.
        self._refusals += 1
        never = self._refusals >= _RENAME_REFUSALS and not self._site.has_renamed
        remedy = self._site.rename_remedy
        return error.advising(remedy, permanent=never or isinstance(error, UnableError))


def _name_taken(path: str) -> NameTakenError:
    return NameTakenError(f"the file {path} exists, and is never replaced")


def _unconfirmed(path: str) -> RemoteError:
    return RemoteError(
        f"renaming {path}: the answer was lost, and the account may not look whether the file "
        "has left tempDirectory. It may have landed",
        Cause.SERVER,
        permanent=True,
    )


def _vanished(error: RemoteError) -> RemoteError:
    return RemoteError(
        f"{error}: something took the temporary file before it was renamed. If the partner "
        "collects hidden files too, set tempDirectory; if the server takes a file when it "
        "is closed, set rename: false",
        Cause.SERVER,
        permanent=True,
    )
