"""Uploads one file under a temporary name and renames it. What it has achieved survives a retry.

Invariants:
- The rename is sent only after every write, the sync and the close were answered with success.
- The file counts as landed only on evidence: an answered rename, or our file under the final name.
  A temporary file that is gone proves nothing, as servers also discard uploads and lose folders.
- Without evidence, `ifUnconfirmed` decides. Only `resend` uploads a file whose rename was sent.
- Each upload has its own temporary name, so a late request from a dead connection harms nothing.
"""

import asyncio
import math
from dataclasses import replace
from functools import partial

from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...remote.base import (
    EntryType,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
)
from ...remote.sftp.session import SftpSession
from ..uploader import FileStatus, Upload
from .direct_upload import PERHAPS_TAKEN, DirectUpload, name_taken
from .directory import RemoteDirectory
from .orphans import Orphans

_RENAME_REFUSALS = 3
_FOR_A_PERSON = (
    "Ask the partner whether it arrived before you send it again, as ifUnconfirmed is fail"
)


class UnconfirmedError(ServerRefusalError):
    """A rename may have worked, and nothing on the server shows whether it did."""

    def __init__(self, site: RemoteDirectory, path: str, reason: str) -> None:
        message = f"renaming {site.remote(path)}: {reason}. It may have landed"
        if site.settings.if_unconfirmed == "fail":
            super().__init__(f"{message}. {_FOR_A_PERSON}", Cause.UNCONFIRMED, permanent=True)
        else:
            super().__init__(message, Cause.SERVER, permanent=True)


class AtomicUpload(DirectUpload):
    """Under a hidden name, then renamed."""

    def __init__(
        self,
        parcel: Upload,
        site: RemoteDirectory,
        orphans: Orphans,
        data_file: Upload | None = None,
    ) -> None:
        """For a control file, `data_file` is the file that it follows."""
        super().__init__(parcel, site, orphans)
        self._data_landing = data_file and AtomicUpload(
            replace(data_file, fate=FileStatus.ABSENT), site, orphans
        )
        self._clock = asyncio.get_running_loop().time
        self._temporary: str | None = None
        """Our temporary file, if the server may hold one."""
        self._created = False
        self._uploaded_on: SftpSession | None = None
        """The session that completed the temporary file; None while it has to be uploaded."""
        self._sweepable_at = math.inf
        self._rename_pending = False
        """Whether a rename of the present temporary file may have taken effect, or yet may."""
        self._resending = False
        """Whether a rename of an earlier temporary file may have taken effect."""
        self._renamed = False
        """Whether the server answered a rename with success."""
        self._name_was_new = not parcel.named
        """Whether the final name is random, or was seen to be free before the first rename."""
        self._refusals = 0
        self._took_another_name = False

    async def attempt(self, session: SftpSession) -> None:
        while not await self._upload_and_rename(session):
            self._temporary = self._uploaded_on = None
            self._rename_pending, self._resending = False, True
        # Rolling back would not take back a first copy, and could delete another writer's file.
        is_only_ours = not self._resending and (self._renamed or not self.parcel.named)
        self.parcel.fate = FileStatus.LANDED if is_only_ours else FileStatus.COMMITTED

    async def give_up(self, session: SftpSession | None) -> None:
        if self._data_landing:
            await self._data_landing.give_up(session)
        if self._temporary:
            certain = self._created and not self._rename_pending
            await self._orphans.discard(session, self._temporary, certain=certain)
            self._temporary = None

    async def _upload_and_rename(self, session: SftpSession) -> bool:
        """True once the file has landed, and False if it has to be resent."""
        if not self._uploaded_on:
            if self._resending:
                if await self._is_in_place(session, temporary_is_gone=True):
                    return True
                await self._resend_data_file_if_gone(session)
            await self._check_names(session)
            await self._upload(session)
        assert self._temporary
        if self.parcel.named:
            taken = await self._site.exists(session, self.parcel.path)
            if taken:
                return await self._after_finding_name_taken(session, self._temporary)
            if self.parcel.fate is FileStatus.ABSENT:
                self._name_was_new = taken is False
        return await self._rename(session, self._temporary)

    async def _resend_data_file_if_gone(self, session: SftpSession) -> None:
        """A control file alone would start a load of nothing, and keep the name taken."""
        if landing := self._data_landing:
            if landing.opened or await self._site.exists(session, landing.parcel.path) is False:
                await landing.attempt(session)
            self._data_landing = None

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
            if self._created or isinstance(error, ConnectionLostError):
                await self.give_up(session)
            self._temporary = None
            raise
        self._uploaded_on = session
        self.parcel.resends += self._resending

    async def _rename(self, session: SftpSession, temporary: str) -> bool:
        is_repeat, self._rename_pending = self._rename_pending, True
        self.parcel.fate = FileStatus.UNKNOWN
        try:
            await self._send_rename(session, temporary)
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            return await self._after_refusal(session, temporary, error, is_repeat=is_repeat)
        self._renamed = True
        return True

    async def _send_rename(self, session: SftpSession, temporary: str) -> None:
        site = self._site
        rename = partial(
            site.rename, session, temporary, self.parcel.path, is_random=not self.parcel.named
        )
        if site.settings.temp_directory:
            await site.in_folder(session, self.parcel.path, rename)
        else:
            await rename()
        site.has_renamed = True

    async def _after_finding_name_taken(self, session: SftpSession, temporary: str) -> bool:
        """The caller's name exists, perhaps through an earlier rename of ours."""
        if self.parcel.fate is FileStatus.UNKNOWN:
            gone = await self._site.exists(session, temporary) is False
            if await self._is_in_place(session, temporary_is_gone=gone):
                return True
            if gone and self._rename_pending:
                return self._decide_without_evidence(may_assume=True)
        raise name_taken(self.parcel.path)

    async def _after_refusal(
        self, session: SftpSession, temporary: str, error: RemoteError, *, is_repeat: bool
    ) -> bool:
        """A rename was refused, which can also mean that an earlier one took effect."""
        staged = bool(self._site.settings.temp_directory)
        # In one folder, "not found" means that the temporary file is gone, or the whole folder.
        missing = isinstance(error, RemoteNotFoundError) and not staged
        still_there = False if missing else await self._site.exists(session, temporary)
        gone = still_there is False
        in_doubt = gone or is_repeat or self._resending
        if in_doubt and await self._is_in_place(session, temporary_is_gone=gone):
            return True
        if gone and (is_repeat or session is not self._uploaded_on):
            return self._decide_without_evidence(may_assume=is_repeat)
        if gone:
            raise _vanished(error)
        if is_repeat and staged and still_there is None:
            await self.give_up(session)
            return self._decide_without_evidence(may_assume=False)
        self._rename_pending = is_repeat
        if in_doubt:
            await self._refuse_if_taken(session)
        else:
            self.parcel.fate = FileStatus.ABSENT
            if await self._may_be_taken(session, error):
                return await self._try_another_name(session, temporary, error)
        raise self._refused(error)

    async def _is_in_place(self, session: SftpSession, *, temporary_is_gone: bool) -> bool:
        """Whether the final name holds our file. If so, a temporary file that is left is removed.

        The size is enough if the name was new and the temporary file is gone. A caller's name is
        read back all the same where that is allowed, as another replica may have used it since.
        """
        parcel = self.parcel
        entry = await self._site.examine(session, parcel.path)
        if not entry or entry.type is EntryType.FOLDER or entry.size != parcel.content.size:
            return False
        in_place = temporary_is_gone and self._name_was_new
        if parcel.named or not in_place:
            try:
                path = self._site.remote(parcel.path)
                in_place = await session.starts_with(path, parcel.content.chunks)
            except RemoteError as error:
                if isinstance(error, ConnectionLostError):
                    raise
        if in_place and not temporary_is_gone:  # a rename by link and unlink stopped halfway
            await self.give_up(session)
        return in_place

    def _decide_without_evidence(self, *, may_assume: bool) -> bool:
        """Applies `ifUnconfirmed`: True to count the file as landed, and False to resend it."""
        choice = self._site.settings.if_unconfirmed
        if choice == "resend":
            return False
        if choice == "assumeLanded" and may_assume and self._clock() < self._sweepable_at:
            return True
        reason = "the connection broke, and the file cannot be found under either of its names"
        raise UnconfirmedError(self._site, self.parcel.path, reason)

    async def _try_another_name(
        self, session: SftpSession, temporary: str, refusal: RemoteError
    ) -> bool:
        """A name is taken if the server refuses it both before and after it takes another."""
        site = self._site
        if self._took_another_name:
            raise name_taken(self.parcel.path)
        if site.settings.temp_directory and not site.has_renamed:
            raise self._refused(refusal.with_hint(PERHAPS_TAKEN))  # or no file can leave it
        other = site.temporary(self.parcel.path)
        try:
            await session.rename(site.remote(temporary), site.remote(other))
        except RemoteError as error:
            if not isinstance(error, ConnectionLostError):
                raise self._refused(refusal) from None
            await self._orphans.discard(None, other, certain=False)
            await self.give_up(None)
            self._uploaded_on = None
            raise
        self._temporary, self._took_another_name = other, True
        return await self._rename(session, other)

    def _refused(self, error: RemoteError) -> RemoteError:
        site, path = self._site, self.parcel.path
        if isinstance(error, RemoteNotFoundError):
            return site.with_remedy(error, path)
        self._refusals += 1
        persists = error.permanent or self._refusals >= _RENAME_REFUSALS
        if self._resending and persists:
            reason = (
                "the connection broke, and the server now refuses the name, as if it were taken"
            )
            return UnconfirmedError(site, path, reason)
        if isinstance(error, RemotePermissionError):
            return site.with_remedy(error, path).with_hint(site.rename_remedy)
        # Servers that cannot rename often answer only "failure", as a passing fault does.
        never = isinstance(error, RemoteUnsupportedError) or (persists and not site.has_renamed)
        return error.with_hint(site.rename_remedy, permanent=never)


def _vanished(error: RemoteError) -> RemoteError:
    return ServerRefusalError(
        f"{error}: something took the temporary file before it was renamed. If the partner "
        "collects hidden files too, set tempDirectory; if the server takes a file when it "
        "is closed, set rename: false",
        Cause.SERVER,
        permanent=True,
    )
