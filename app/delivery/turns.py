"""Makes the uploads to one name take turns, in the order in which they were accepted.

All names share one order, so uploads that have several names cannot deadlock.
"""

import asyncio
import itertools
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

OVERTAKE_SECS = 5.0
"""How long a complete file waits for an earlier one whose body is still arriving."""


@dataclass(eq=False, slots=True)
class Turn:
    """One upload's place in the queue of each of its names."""

    names: Collection[str]
    is_arriving: Callable[[], bool]
    number: int
    is_first: asyncio.Event = field(default_factory=asyncio.Event)
    superseded: bool = False
    """Whether a later upload overtook this one, and may have landed under its name."""


class Turns:
    """A first-in, first-out queue for each name that is in use."""

    def __init__(self) -> None:
        self._queues: dict[str, dict[Turn, None]] = {}
        self._numbers = itertools.count()

    def join(self, names: Collection[str], is_arriving: Callable[[], bool] = bool) -> Turn:
        """Every turn must `leave`."""
        turn = Turn(names, is_arriving, next(self._numbers))
        self._append(turn)
        return turn

    async def wait(self, turn: Turn) -> None:
        """Returns once `turn` is first. A slow client's upload is moved behind it after 5 s."""
        while not turn.is_first.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(OVERTAKE_SECS):
                    await turn.is_first.wait()
            for name in turn.names:
                ahead = itertools.takewhile(lambda other: other is not turn, self._queues[name])
                for slow in [other for other in ahead if other.is_arriving()]:
                    self.leave(slow)
                    self._append(slow)

    def leave(self, turn: Turn, landed_as: str | None = None) -> None:
        """`landed_as` is the name that its file has or may have now."""
        for other in self._queues.get(landed_as, ()) if landed_as else ():
            other.superseded |= other.number < turn.number
        turn.is_first.clear()
        for name in turn.names:
            queue = self._queues[name]
            del queue[turn]
            if queue:
                self._wake_if_first(next(iter(queue)))
            else:
                del self._queues[name]

    def _append(self, turn: Turn) -> None:
        for name in turn.names:
            self._queues.setdefault(name, {})[turn] = None
        self._wake_if_first(turn)

    def _wake_if_first(self, turn: Turn) -> None:
        if all(next(iter(self._queues[name])) is turn for name in turn.names):
            turn.is_first.set()
