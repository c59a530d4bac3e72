"""A process's journal: its lease, its ids, and the one task that writes to the database."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from .. import logs
from ..config.journal import JournalSettings
from ..errors import Failure, JournalDownError, JournalUnusableError, SftpostError
from ..metrics import JournalMetrics, Metrics
from ..tasks import TaskSet
from . import claims, leases
from .database import Database
from .entries import Delivery, FileEntry
from .group import REFUSED, Changes, Group, LeaseEndedError, Step
from .outcomes import INTERRUPTED
from .schema import SECOND, SLOT_BITS, DeliveryState, Presence
from .sql import Transaction

T = TypeVar("T")
Listener = Callable[[JournalDownError | None], object]

LEASE_SECS = 18.0
"""It is renewed after each sixth of this, when others' expired leases are ended too."""
MAX_BACKLOG = 20_000
"""While the database is down, this many changes are kept to be written later."""
_LAZY_SECS = 0.1
_RETRY_SECS = 0.5


@dataclass(frozen=True, slots=True)
class JournalStatus:
    """Where the journal is kept, and whether it can be written."""

    storage: str
    up: bool
    full: bool
    last_error: Failure | None


@dataclass
class _Waiting:
    """The calls that wait for one transaction."""

    keys: list[tuple[Delivery, asyncio.Future[claims.Claim]]] = field(default_factory=list)
    steps: list[tuple[Step, asyncio.Future[Any]]] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)

    def fail(self, error: JournalDownError) -> None:
        for _, future in (*self.keys, *self.steps):
            _resolve(future, None, error)
        for listener in self.listeners:
            listener(error)


class Journal:
    """Gathers changes, and writes them together. While the database is down, calls fail at once."""

    def __init__(
        self,
        database: Database,
        settings: JournalSettings,
        metrics: Metrics,
        lease_secs: float = LEASE_SECS,
    ) -> None:
        self.database, self.settings = database, settings
        self.metrics = JournalMetrics(metrics)
        self.now: Callable[[], int] = database.store.now
        self.key_life = int(settings.key_hours * 3600 * SECOND)
        self.lease = 0
        self.up = False
        self.full = False
        """Whether only live keys and unfinished deliveries are left, and take `maxBytes`."""
        self.to_settle: dict[int, asyncio.Event] = {}
        """By place: set when it has an open file that no process owns."""
        self.changes = Changes()
        self.pace = lease_secs / LEASE_SECS
        """The factor of the pauses in background work. It is 1 outside simulations."""
        self._lease_secs = lease_secs
        self._loop = asyncio.get_running_loop()
        self._last_error: Failure | None = None
        self._slot: int = leases.SLOTS + secrets.randbelow(leases.SLOTS)
        self._last_id = 0
        self._held: dict[int, Delivery | FileEntry] = {}
        """The deliveries and files that this process is working on."""
        self._waiting = _Waiting()
        self._wanted = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.TimerHandle | None = None
        self._renew_at, self._up_since = -math.inf, math.inf
        self._tasks = TaskSet()
        self.metrics.up.set_function(lambda: self.up)
        self.metrics.full.set_function(lambda: self.full)

    def status(self) -> JournalStatus:
        return JournalStatus(self.database.store.kind, self.up, self.full, self._last_error)

    async def start(self) -> None:
        """Raises if the database can never be used. If it is down, the start goes on."""
        if isinstance(error := await self._write(), JournalUnusableError):
            raise error
        self._tasks.start(self._keep_writing())

    async def stop(self, seconds: float) -> None:
        """Writes what is left and ends the lease, so that no other process waits for it."""
        with suppress(JournalDownError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.transact(partial(leases.end_lease, key_life=self.key_life))
        await self._tasks.cancel_and_wait()
        self.up = False
        self._waiting.fail(self.down_error())
        for timer in filter(None, (self._timer, self._renewal)):
            timer.cancel()
        await self.database.close()

    def new_id(self) -> int:
        self._last_id = max(self._last_id + 1, self.now())
        return self._last_id << SLOT_BITS | self._slot

    def down_error(self) -> JournalDownError:
        reason = f": {self._last_error.message}" if self._last_error else ""
        return JournalDownError(f"the journal is down{reason}; retry")

    @property
    def has_room(self) -> bool:
        """Whether a new delivery without a key can be recorded, now or later."""
        return self.up or len(self.changes) < MAX_BACKLOG

    def save(self, delivery: Delivery) -> None:
        """Its state is written with the next commit, which is within 0.1 s."""
        is_current = not delivery.skipped if delivery.key is None else delivery.lease == self.lease
        if is_current:
            self.changes.deliveries[delivery.id] = delivery
        self._set_held(delivery, is_current and delivery.state == DeliveryState.LANDING)

    def save_file(self, entry: FileEntry) -> None:
        """One of an ended lease must not displace the entry that we may have adopted since."""
        is_current = entry.lease in (0, self.lease)
        if is_current or entry.is_certain:
            self.changes.files[entry.id] = entry
        self._set_held(entry, is_current and entry.state is Presence.OPEN and not entry.released)

    def release_key(self, key: str) -> None:
        """Ends a source's key with the next commit."""
        self.changes.released_keys.append((key,))
        self._write_lazily()

    def write_soon(self) -> None:
        self._wanted.set()

    def after_commit(self, listener: Listener) -> None:
        """Calls it when all that has been saved is written, or with the error if that fails."""
        if self.up:
            self._waiting.listeners.append(listener)
            self._wanted.set()
        else:
            listener(self.down_error())

    async def commit(self) -> None:
        """Raises `JournalDownError` unless all that has been saved is written."""
        future: asyncio.Future[None] = self._loop.create_future()
        self.after_commit(partial(_resolve, future, None))
        await future

    def give_back(self, claim: claims.Claim) -> None:
        """Ends a claim under which nothing was written."""
        claim.delivery.state = REFUSED if claim.is_new else DeliveryState.FAILED
        claim.delivery.cause = INTERRUPTED
        self.save(claim.delivery)

    async def transact(self, step: Callable[[Transaction, int], T]) -> T:
        """Runs `step` in the next transaction, after what has been saved."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._waiting.steps.append((step, self._wake_for(future)))
        return await future

    async def claim(self, wanted: Delivery) -> claims.Claim:
        """With the verdict `WRITE`, the caller must save the delivery's outcome."""
        future: asyncio.Future[claims.Claim] = self._loop.create_future()
        self._waiting.keys.append((wanted, self._wake_for(future)))
        return await future

    def _wake_for(self, future: asyncio.Future[T]) -> asyncio.Future[T]:
        if not self.up:
            raise self.down_error()
        self._wanted.set()
        return future

    def _set_held(self, item: Delivery | FileEntry, is_held: bool) -> None:
        if is_held:
            self._held[item.id] = item
        elif self._held.get(item.id) is item:
            del self._held[item.id]
        self._write_lazily()

    def _write_lazily(self) -> None:
        self._timer = self._timer or self._loop.call_later(_LAZY_SECS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self.changes:
            self._wanted.set()

    async def _keep_writing(self) -> None:
        while True:
            if self.up:
                await self._wanted.wait()
            else:
                await asyncio.sleep(_RETRY_SECS)
            await self._write()

    async def _write(self) -> Exception | None:
        self._wanted.clear()
        changes, self.changes = self.changes, Changes()
        waiting, self._waiting = self._waiting, _Waiting()
        started = self._loop.time()
        try:
            await self._write_group(changes, waiting)
        except Exception as error:  # noqa: BLE001 - every caller must get an answer
            self._mark_down(error)
            self._give_up(changes, waiting)
            return error
        except asyncio.CancelledError:
            self._give_up(changes, waiting)
            raise
        self.metrics.commit_seconds.observe(self._loop.time() - started)
        if not self.up and self._last_error:
            logs.info("the journal is up")
        self.up, self._up_since = True, min(self._up_since, started)
        for delivery in changes.deliveries.values():
            delivery.written = True
        for entry in changes.files.values():
            entry.shares.clear()
        for listener in waiting.listeners:
            listener(None)
        return None

    def _give_up(self, changes: Changes, waiting: _Waiting) -> None:
        """Fails all calls. The changes are kept, and are written alone when the database is up."""
        self.up, self._up_since = False, math.inf
        changes.add(self.changes)
        self.changes, later, self._waiting = changes, self._waiting, _Waiting()
        waiting.fail(self.down_error())
        later.fail(self.down_error())

    async def _write_group(self, changes: Changes, waiting: _Waiting) -> None:
        keys, steps = [key for key, _ in waiting.keys], [step for step, _ in waiting.steps]
        if must_renew := not self.up or self._loop.time() >= self._renew_at - 0.01:
            self._plan_renewal()
            # After an outage, all leases have expired. The others get time to renew theirs.
            may_end_others = self._loop.time() - self._up_since > self._lease_secs / 7
            # A commit whose answer was lost may have given us claims that nobody knows of.
            keep = None if self.up else [*self._held, *changes.deliveries, *changes.files]
            steps.append(partial(self._renew, may_end_others=may_end_others, keep=keep))
        while True:
            group = Group(await self._current_lease(), self.key_life, changes, keys, steps)
            try:
                sync = group.needs_sync or bool(waiting.steps)
                resolved, results = await self.database.write(group.write, sync=sync)
                break
            except LeaseEndedError:
                logs.warning("another process has taken over this one's deliveries")
                self.lease = 0
        for wanted, future in waiting.keys:
            claim = resolved.get(wanted.id) or claims.Claim(claims.Verdict.WRITE, wanted, (), True)
            if claim.verdict is claims.Verdict.WRITE:
                claim.delivery.lease = self.lease
                self._held[claim.delivery.id] = claim.delivery
                if future.cancelled():
                    self.give_back(claim)
            _resolve(future, claim, None)
        for (_, step_future), result in zip(waiting.steps, results, strict=False):
            _resolve(step_future, result, None)
        for place in results[-1] if must_renew else ():
            if place in self.to_settle:
                self.to_settle[place].set()

    def _plan_renewal(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._renew_at = self._loop.time() + self._lease_secs / 6
        self._renewal = self._loop.call_at(self._renew_at, self._wanted.set)

    async def _current_lease(self) -> int:
        if not self.lease:
            self.lease = await self.database.write(self._start_lease)
            if self._slot >= leases.SLOTS:  # the ids so far followed this machine's clock
                self._last_id = 0
            self._slot = self.lease % 2**SLOT_BITS
        return self.lease

    def _start_lease(self, transaction: Transaction) -> int:
        self.database.store.read_clock(transaction)
        return leases.start_lease(transaction, int(self._lease_secs * SECOND))

    def _renew(
        self, transaction: Transaction, lease: int, *, may_end_others: bool, keep: list[int] | None
    ) -> list[int]:
        self.database.store.read_clock(transaction)
        leases.renew(transaction, lease, int(self._lease_secs * SECOND))
        if keep is not None:
            leases.release(transaction, lease, keep, self.key_life)
        if may_end_others and (count := leases.end_expired_leases(transaction, self.key_life)):
            self.metrics.takeovers.inc(count)
        return leases.places_to_settle(transaction)

    def _mark_down(self, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, SftpostError):
            logs.bug("could not write the journal", error)
            message = "sftpost failed; its log has the details"
        elif self.up or not self._last_error:
            logs.warning("the journal is down", detail=message)
        self._last_error = Failure(time.time(), "journal", message)


def _resolve(future: asyncio.Future[Any], result: object, error: JournalDownError | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(JournalDownError(str(error)))
    else:
        future.set_result(result)
