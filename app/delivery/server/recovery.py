"""Finds out on the server what became of a file with an open intent, and completes it.

Its uploader may only be paused, or its rename may be on its way. So the temporary file is moved
first, and removed only when the journal has the outcome.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...errors import Cause, NameTakenError, ServerRefusalError
from ...journal.intents import FileIntent
from ...journal.schema import Presence
from ...remote.upload_session import UploadSession
from ...templates import FileInfo, NameOrigin
from ..settling import apply_if_unconfirmed
from ..upload import Upload
from .control_file import ControlFileTemplate
from .directory import RemoteDirectory
from .orphans import Orphans
from .replacement import LATE_SECS

_REFUSALS = 3
"""After this many, the account is taken to be one that may not look at files."""


@dataclass
class Recovery:
    """Settles one destination's intents."""

    _directory: RemoteDirectory
    _orphans: Orphans
    _land_control_file: Callable[[UploadSession, Upload], Awaitable[None]]

    def __post_init__(self) -> None:
        self._settings = self._directory.settings
        self._refusals: Counter[int] = Counter()

    async def settle(self, session: UploadSession, intent: FileIntent) -> None:
        await self._directory.raise_if_missing(session)
        entry = intent.entry
        if not entry.intent.has_landed:
            await self._settle_data_file(session, intent)
        if entry.state is Presence.OPEN:
            await self._settle_control_file(session, intent)
        self._refusals.pop(entry.id, None)

    async def _settle_data_file(self, session: UploadSession, intent: FileIntent) -> None:
        entry, file = intent.entry, intent.entry.intent.file
        has_landed = await self._has_landed(session, intent, file, entry.size, entry.sha256)
        choice = self._choice(intent, file)
        if has_landed is None and choice == "assumeLanded":
            has_landed, entry.decided = True, choice
        if has_landed is not None and entry.turn and intent.temporary != file.path:
            await self._settle_old_files(session, intent, restore=not has_landed)
        if has_landed:
            intent.mark_landed()
        elif has_landed is None:
            apply_if_unconfirmed(intent, choice)
        else:
            intent.close_as_not_landed()
        await intent.confirm()
        # Without keys, the uploader may be cut off from the database and still be writing.
        is_partial = not has_landed and intent.is_keyed and file.origin is NameOrigin.RANDOM
        await self._remove_leftover(session, intent.temporary, file.path, is_partial=is_partial)

    async def _settle_control_file(self, session: UploadSession, data: FileIntent) -> None:
        """Without keys it is not written, as the client sends the records again in a new file."""
        entry, settings = data.entry, self._settings.control_file
        if not settings:  # it has left the configuration
            data.close(Presence.LANDED)
            return
        upload = ControlFileTemplate(settings, entry.intent.file).upload(data)
        intent, file, body = upload.intent, upload.file, upload.body
        temporary = intent.temporary
        has_landed = await self._has_landed(session, intent, file, body.size, body.sha256)
        if has_landed is None:
            choice = self._choice(intent, file)
            has_data = await self._directory.exists(session, entry.intent.file.path) is not False
            if choice == "resend" and has_data and intent.is_keyed:
                entry.decided = choice
            else:
                apply_if_unconfirmed(intent, choice)
        elif has_landed:
            intent.mark_landed()
        elif not intent.is_keyed:
            intent.close_as_not_landed()
        await intent.record(None)
        must_land = entry.state is Presence.OPEN
        await self._remove_leftover(session, temporary, file.path, is_partial=must_land)
        if must_land:
            await self._complete(session, upload)

    async def _complete(self, session: UploadSession, control: Upload) -> None:
        """If the account may not look, only an admin can say whose control file has the name."""
        intent = control.intent
        is_blind = await self._directory.exists(session, control.path) is None
        try:
            await self._land_control_file(session, control)
        except (NameTakenError, ServerRefusalError) as error:
            may_be_taken = isinstance(error, NameTakenError) or intent.entry.decided == "resend"
            if not (is_blind and may_be_taken and intent.temporary):
                raise
            apply_if_unconfirmed(intent, "fail")

    async def _has_landed(
        self, session: UploadSession, intent: FileIntent, file: FileInfo, size: int, sha256: str
    ) -> bool | None:
        """None if nothing shows it. Afterwards no rename of the file can take effect."""
        if (temporary := intent.temporary) is None:
            return False
        directory, replaces = self._directory, intent.entry.turn is not None
        is_unrenamed = temporary != file.path and await self._withdraw(session, intent, temporary)
        if is_unrenamed and replaces:
            return False
        # Both names exist if a rename by link and unlink stopped halfway.
        # With `rename: false`, a file of the right size can lack a block.
        was_free = not (replaces or is_unrenamed or temporary == file.path)
        is_there = await directory.holds(session, file, size, sha256, was_free=was_free)
        if is_there or is_unrenamed:
            return bool(is_there)
        if is_there is None and self._may_pass(intent):
            raise ServerRefusalError(f"examining {file.path}: the server refuses", Cause.SERVER)
        await directory.raise_if_missing(session)
        return None

    async def _withdraw(self, session: UploadSession, intent: FileIntent, temporary: str) -> bool:
        try:
            return await self._directory.withdraw(session, temporary)
        except ServerRefusalError:
            exists = await self._directory.exists(session, temporary)
            if self._may_pass(intent) or (exists and intent.age_secs < LATE_SECS):
                raise
            intent.entry.intent.may_assume = False
            return bool(exists)

    def _may_pass(self, intent: FileIntent) -> bool:
        """Counts a refusal, and says whether it could still be a passing fault."""
        self._refusals[intent.entry.id] += 1
        return self._refusals[intent.entry.id] < _REFUSALS

    def _choice(self, intent: FileIntent, file: FileInfo) -> str:
        """`ifUnconfirmed`, unless something other than the rename can have taken the file."""
        choice, is_young = (
            self._settings.if_unconfirmed,
            intent.age_secs < self._settings.orphan_age,
        )
        may_assume = intent.is_keyed and intent.entry.intent.may_assume and is_young
        if intent.temporary == file.path or (choice == "assumeLanded" and not may_assume):
            return "resend"
        return choice

    async def _settle_old_files(
        self, session: UploadSession, intent: FileIntent, *, restore: bool
    ) -> None:
        """Puts back, or removes, the files that a replacement moved aside."""
        temporary, known = intent.temporary, intent.entry.intent
        for path in filter(None, (known.file.path, known.control_path)):
            if temporary and self._directory.match_temporary(temporary):
                aside = self._directory.aside_path(path, temporary)
                if await self._directory.exists(session, aside) is False:
                    continue
                await intent.confirm()
                if restore:
                    await self._orphans.put_back(session, aside, path)
                else:
                    await self._orphans.discard(session, aside, certain=False)

    async def _remove_leftover(
        self, session: UploadSession, temporary: str | None, path: str, *, is_partial: bool
    ) -> None:
        """`is_partial` says that, with `rename: false`, a file at `path` is our unfinished one."""
        if temporary and temporary != path:
            withdrawn = self._directory.withdrawn_path(temporary)
            await self._orphans.discard(session, withdrawn, certain=False)
        elif temporary and is_partial:
            await self._directory.try_remove(session, path)
