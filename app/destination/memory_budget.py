"""Counts one destination's memory against `bufferBytes`, and queues the batches that must wait.

A batch holds a `Lease` while it is read and converted. Its bytes then pass to its files.

Invariants:
- `used`, the bytes of all leases and files, is never above `limit`.
- Files release their bytes when they land or fail, so waiting for those cannot deadlock.
- Leases that wait while they hold bytes could block each other. If they hold so much that the
  oldest could never continue, the youngest are refused. A lease that asks for `up_to` a size
  instead gets what the others leave, and none is refused for its sake.
"""

import asyncio
import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import BufferFullError, SftpostError, ShuttingDownError
from ..records.limits import never_fits
from ..units import KIB, MIB, show_size

WAITING_BYTES = 48 * MIB
"""How much memory outside the buffer all waiting batches may hold, such as their sockets' reads."""
_SMALL_BYTES = 64 * KIB
_KEPT_FOR_SMALL = 8 * MIB
"""The part of `WAITING_BYTES` that only batches with up to `_SMALL_BYTES` may use."""


@dataclass(eq=False, slots=True)
class _Waiter:
    lease: "Lease"
    held: int
    need: int
    uncounted: int
    up_to: bool
    granted: "asyncio.Future[None]"
    queued: bool = True


class MemoryBudget:
    """The bytes in use, and a queue of leases in which the oldest is served first."""

    def __init__(self, limit: int, timeout: float, free_memory: Callable[[], None]) -> None:
        """`free_memory` finishes the open files. It is called when a lease has to wait."""
        self.limit = limit
        self.max_for_estimates = limit * 3 // 4
        """No estimate takes a lease past this, so that other batches keep some space."""
        self.used = 0
        self._leased = 0
        self._timeout = timeout
        self._free_memory = free_memory
        self._ages = itertools.count()
        self._waiting_with_bytes: list[_Waiter] = []
        self._waiting_empty: dict[_Waiter, None] = {}
        self._held_by_waiters = 0
        self._uncounted = 0
        self._closed_because: str | None = None

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting_with_bytes or self._waiting_empty)

    def lease(self) -> "Lease":
        return Lease(self, next(self._ages))

    def release(self, size: int) -> None:
        """Frees bytes that a file held."""
        self.used -= size
        self._grant()

    def close(self, reason: str) -> None:
        """Fails all waits, now and later, with a `ShuttingDownError`."""
        self._closed_because = reason
        for waiter in [*self._waiting_with_bytes, *self._waiting_empty]:
            self._resolve(waiter, ShuttingDownError(reason))

    def raise_if_closed(self) -> None:
        if self._closed_because:
            raise ShuttingDownError(self._closed_because)

    def resize(self, lease: "Lease", size: int) -> bool:
        """Changes a lease if that needs no waiting. An empty lease does not pass the queue."""
        need = size - lease.size
        if not need:
            return True
        if need > 0 and (self.used + need > self.limit or (self.has_waiters and not lease.size)):
            return False
        self._grow(lease, need)
        if need < 0:
            self._grant()
        return True

    def transfer_to_files(self, lease: "Lease") -> int:
        """Empties the lease and returns its size. The bytes stay in use until `release`."""
        size, lease.size = lease.size, 0
        self._leased -= size
        return size

    async def wait_for(self, lease: "Lease", size: int, uncounted: int, up_to: bool) -> None:
        if size > self.limit:
            raise never_fits(self.limit)
        self.raise_if_closed()
        self._free_memory()
        capacity = WAITING_BYTES - (_KEPT_FOR_SMALL if uncounted > _SMALL_BYTES else 0)
        if self._uncounted and self._uncounted + uncounted > capacity:
            raise self._buffer_full()
        loop = asyncio.get_running_loop()
        waiter = _Waiter(
            lease, lease.size, size - lease.size, uncounted, up_to, loop.create_future()
        )
        self._held_by_waiters += waiter.held
        self._uncounted += uncounted
        if waiter.held:
            bisect.insort(self._waiting_with_bytes, waiter, key=lambda other: other.lease.age)
        else:
            self._waiting_empty[waiter] = None
        started = loop.time()
        timer = loop.call_later(
            self._timeout - lease.waited, lambda: self._refuse_if_queued(waiter)
        )
        try:
            self._grant()
            await waiter.granted
        finally:
            timer.cancel()
            lease.waited += loop.time() - started
            self._refuse_if_queued(waiter)

    def _grant(self) -> None:
        """Grants what fits, oldest first."""
        if not self.has_waiters:
            return
        self._break_deadlock()
        granted = []
        for waiter in itertools.chain(self._waiting_with_bytes, self._waiting_empty):
            need = self._need(waiter)
            if self.used + need <= self.limit:
                self._grow(waiter.lease, need)
                granted.append(waiter)
                if need < waiter.need:
                    break  # it has taken all the space that there is
            elif self._leased + need <= self.limit:
                break  # it fits once files have landed, so no younger lease may take the space
        for waiter in granted:
            self._resolve(waiter, None)

    def _need(self, waiter: _Waiter) -> int:
        return min(waiter.need, self.limit - self._held_by_waiters) if waiter.up_to else waiter.need

    def _break_deadlock(self) -> None:
        while (
            self._waiting_with_bytes
            and self._held_by_waiters + self._need(self._waiting_with_bytes[0]) > self.limit
        ):
            self._resolve(self._waiting_with_bytes[-1], self._buffer_full())

    def _refuse_if_queued(self, waiter: _Waiter) -> None:
        if waiter.queued:
            self._resolve(waiter, self._buffer_full())
            self._grant()

    def _resolve(self, waiter: _Waiter, error: SftpostError | None) -> None:
        waiter.queued = False
        self._held_by_waiters -= waiter.held
        self._uncounted -= waiter.uncounted
        if waiter.held:
            self._waiting_with_bytes.remove(waiter)
        else:
            del self._waiting_empty[waiter]
        if waiter.granted.done():
            return
        if error:
            waiter.granted.set_exception(error)
        else:
            waiter.granted.set_result(None)

    def _grow(self, lease: "Lease", change: int) -> None:
        lease.size += change
        self._leased += change
        self.used += change

    def _buffer_full(self) -> BufferFullError:
        limit = show_size(self.limit)
        return BufferFullError(f"no room in the destination's buffer (bufferBytes, {limit}); retry")


@dataclass(eq=False, slots=True)
class Lease:
    """The bytes of a batch that is still being read or converted."""

    budget: MemoryBudget
    age: int
    size: int = 0
    waited: float = 0.0
    """The seconds of all its waits together."""

    def try_resize(self, size: int) -> bool:
        return self.budget.resize(self, size)

    async def resize(self, size: int, uncounted: int = 0, *, up_to: bool = False) -> None:
        """`uncounted` is the memory that the batch holds beyond its lease while it waits."""
        if not self.try_resize(size):
            await self.budget.wait_for(self, size, uncounted, up_to)

    def release(self) -> None:
        if self.size:
            self.try_resize(0)
