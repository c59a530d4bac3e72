"""The `bufferBytes` of one destination, and who waits for them.

Invariants:
- `used` is never above `limit`. It is what leases hold plus what files hold.
- Files give their bytes back unaided, so waiting for those is safe.
- Leases that wait while they hold bytes never hold so much that the oldest could not go on: the
  youngest are refused first. So half-read bodies cannot block one another. A lease that asks for
  `up_to` a size gets what those leases leave instead, and nobody is refused for it.
"""

import asyncio
import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import BufferFullError, SftpostError
from ..records.growth import never_fits
from ..units import KIB, MIB, show_size

WAITING_BYTES = 48 * MIB
"""What waiting callers may hold that the budget has no room for, such as their sockets' reads."""
_SMALL_BYTES = 64 * KIB
_KEPT_FOR_SMALL = 8 * MIB


@dataclass(eq=False, slots=True)
class _Waiter:
    lease: "Lease"
    held: int
    need: int
    outside: int
    up_to: bool
    granted: "asyncio.Future[None]"
    queued: bool = True


class MemoryBudget:
    def __init__(self, limit: int, patience: float, make_room: Callable[[], None]) -> None:
        """`make_room` is called when somebody has to wait, and finishes the open files."""
        self.limit = limit
        self.most_for_estimates = limit * 3 // 4
        """No estimate takes a lease past this, so that other batches keep some room."""
        self.used = 0
        self._leased = 0
        self._patience = patience
        self._make_room = make_room
        self._ages = itertools.count()
        self._holders: list[_Waiter] = []
        self._newcomers: dict[_Waiter, None] = {}
        self._stuck = 0
        self._outside = 0
        self._closed: SftpostError | None = None

    @property
    def is_short(self) -> bool:
        return bool(self._holders or self._newcomers)

    def lease(self) -> "Lease":
        return Lease(self, next(self._ages))

    def give_back(self, size: int) -> None:
        """Frees bytes that a file held."""
        self.used -= size
        self._serve()

    def close(self, error: SftpostError) -> None:
        self._closed = error
        for waiter in [*self._holders, *self._newcomers]:
            self._answer(waiter, error)

    def resize(self, lease: "Lease", size: int) -> bool:
        """Changes a lease if that needs no waiting."""
        need = size - lease.size
        if not need:
            return True
        if need > 0 and (self.used + need > self.limit or (self.is_short and not lease.size)):
            return False
        self._move(lease, need)
        if need < 0:
            self._serve()
        return True

    def hand_over(self, lease: "Lease") -> None:
        """The lease's bytes are now the files'."""
        self._leased -= lease.size
        lease.size = 0

    async def wait_for(self, lease: "Lease", size: int, outside: int, up_to: bool) -> None:
        if size > self.limit:
            raise never_fits(self.limit)
        if self._closed:
            raise self._closed
        self._make_room()
        room = WAITING_BYTES - (_KEPT_FOR_SMALL if outside > _SMALL_BYTES else 0)
        if self._outside and self._outside + outside > room:
            raise self._no_room()
        loop = asyncio.get_running_loop()
        waiter = _Waiter(lease, lease.size, size - lease.size, outside, up_to, loop.create_future())
        self._stuck += waiter.held
        self._outside += outside
        if waiter.held:
            bisect.insort(self._holders, waiter, key=lambda holder: holder.lease.age)
        else:
            self._newcomers[waiter] = None
        started = loop.time()
        timer = loop.call_later(self._patience - lease.waited, lambda: self._give_up(waiter))
        try:
            self._serve()
            await waiter.granted
        finally:
            timer.cancel()
            lease.waited += loop.time() - started
            self._give_up(waiter)

    def _serve(self) -> None:
        """Grants what fits, oldest first."""
        if not self.is_short:
            return
        self._break_deadlock()
        granted = []
        for waiter in itertools.chain(self._holders, self._newcomers):
            need = self._need(waiter)
            if self.used + need <= self.limit:
                self._move(waiter.lease, need)
                granted.append(waiter)
                if need < waiter.need:
                    break  # it has all the room that there is
            elif self._leased + need <= self.limit:
                break  # landing will make its room, so nobody younger may take it
        for waiter in granted:
            self._answer(waiter, None)

    def _need(self, waiter: _Waiter) -> int:
        return min(waiter.need, self.limit - self._stuck) if waiter.up_to else waiter.need

    def _break_deadlock(self) -> None:
        while self._holders and self._stuck + self._need(self._holders[0]) > self.limit:
            self._answer(self._holders[-1], self._no_room())

    def _give_up(self, waiter: _Waiter) -> None:
        if waiter.queued:
            self._answer(waiter, self._no_room())
            self._serve()

    def _answer(self, waiter: _Waiter, error: SftpostError | None) -> None:
        waiter.queued = False
        self._stuck -= waiter.held
        self._outside -= waiter.outside
        if waiter.held:
            self._holders.remove(waiter)
        else:
            del self._newcomers[waiter]
        if waiter.granted.done():
            return
        if error:
            waiter.granted.set_exception(error)
        else:
            waiter.granted.set_result(None)

    def _move(self, lease: "Lease", change: int) -> None:
        lease.size += change
        self._leased += change
        self.used += change

    def _no_room(self) -> BufferFullError:
        limit = show_size(self.limit)
        return BufferFullError(f"no room in the destination's buffer (bufferBytes, {limit}); retry")


@dataclass(eq=False, slots=True)
class Lease:
    """The bytes of a batch that is still being read or prepared."""

    budget: MemoryBudget
    age: int
    size: int = 0
    waited: float = 0.0
    """Seconds, over all its waits for room."""

    def try_resize(self, size: int) -> bool:
        return self.budget.resize(self, size)

    async def resize(self, size: int, outside: int = 0, *, up_to: bool = False) -> None:
        """`outside` is the memory that the caller holds beyond its lease while it waits."""
        if not self.try_resize(size):
            await self.budget.wait_for(self, size, outside, up_to)

    def release(self) -> None:
        if self.size:
            self.try_resize(0)
