"""Settles the intents that a dead process, or an upload that gave up, has left open."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from .. import logs
from ..backoff import Backoff
from ..errors import JournalDownError, SftpostError
from ..journal.destination import DestinationJournal
from ..journal.intents import FileIntent
from ..journal.schema import Presence
from .health import Health


class Examiner(Protocol):
    """Finds out from the partner's side whether a file has landed."""

    async def can_examine(self, *, connect: bool) -> bool:
        """If not, the intents are left to a process that can reach the server."""

    async def settle(self, intent: FileIntent) -> None:
        """Closes the intent, or raises if that has to be tried again."""


def apply_if_unconfirmed(intent: FileIntent, choice: str) -> None:
    """Closes the intent of a file that may have landed. Only keyed repeats need a decision."""
    if intent.is_keyed:
        intent.entry.decided = choice
    is_assumed = intent.is_keyed and choice == "assumeLanded"
    intent.close(Presence.LANDED if is_assumed else Presence.UNCONFIRMED)


@dataclass
class Settler:
    """Takes one destination's open intents that have no owner, one at a time."""

    _examiner: Examiner
    _journal: DestinationJournal
    _health: Health

    def __post_init__(self) -> None:
        self._logged: dict[int, str] = {}
        """The last failure of each file, so that it is logged once."""

    async def run(self) -> None:
        """Runs until it is cancelled."""
        backoff = Backoff(first=0.25, cap=4.0)
        while await self._journal.to_settle.wait():
            backoff.reset()
            while not await self._settle_all():  # noqa: ASYNC110 - it retries
                await asyncio.sleep(backoff.next_delay())
            self._logged.clear()

    async def _settle_all(self) -> bool:
        is_wanted = self._journal.to_settle.is_set()
        self._journal.to_settle.clear()
        last, is_done = 0, True
        with suppress(JournalDownError):
            while await self._examiner.can_examine(connect=is_wanted and not last):
                if not (intent := await self._journal.adopt(after=last)):
                    return is_done
                last = intent.entry.id
                is_done &= await self._settle(intent)
        return False

    async def _settle(self, intent: FileIntent) -> bool:
        entry, destination = intent.entry, self._health.destination
        fields = {"destination": destination, "path": entry.intent.file.path}
        try:
            await self._examiner.settle(intent)
            await intent.journal.commit()
        except SftpostError as error:
            if self._logged.get(entry.id) != error.cause:
                logs.warning("could not settle a file", **fields, detail=str(error))
            self._logged[entry.id] = error.cause
        except Exception as error:  # noqa: BLE001 - the other files must still be settled
            logs.bug("could not settle a file", error, **fields)
        finally:
            if entry.state is Presence.OPEN:
                intent.release()
        if entry.state is Presence.LANDED:
            self._health.record_landing(entry)
        elif entry.state is not Presence.OPEN:
            if entry.intent.has_landed:
                self._health.record_missing_control_file(entry)
            else:
                outcome = {"state": entry.state, "decided": entry.decided}
                logs.warning("a file has not landed", **fields, **outcome)
            if entry.decided == "resend":
                self._health.metrics.possible_duplicates.inc(entry.intent.records or 1)
        return entry.state is not Presence.OPEN
