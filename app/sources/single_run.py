"""One pass that delivers what is on the server now, and ends when that has landed."""

import asyncio

from ..state.history import escape_surrogates
from .glob import split
from .listing import ListedFile, Listing
from .poller import Poller
from .runs import ActiveRun

_ROUNDS = 10
"""How often it looks at files that keep changing."""
_SHORTEST_PAUSE_SECS = 0.05


class SingleRun:
    def __init__(self, engine: Poller, run: ActiveRun) -> None:
        self._engine = engine
        self._run = run
        self._stillness = engine.stillness(polled=False)
        self._left: set[str] | None = None
        """Of the files that were due when it began."""
        self._rounds = 0
        engine.forget_troubles()

    async def go_on(self) -> None:
        """If this raises, it may be called again."""
        engine, run = self._engine, self._run
        while True:
            await engine.checkpoints.settle()
            listing, due = await engine.look(self._stillness, run)
            if first := self._left is None:
                self._judge_emptiness(listing)
            due = [file for file in due if self._is_wanted(file)]
            self._left = {file.path for file in due}
            waits = {file.path: engine.wait_for(file, self._stillness) for file in due}
            # The first wait comes before any reading, which keeps the files in order.
            if not (first and any(waits.values())):
                ready = [file for file in due if not waits[file.path]]
                try:
                    await engine.deliver(ready, listing, run)
                    await engine.checkpoints.settle()
                finally:
                    self._left -= {file.path for file in ready if engine.is_dealt_with(file)}
            self._rounds += 1
            if not self._left or self._rounds >= _ROUNDS:
                break
            await asyncio.sleep(max(_SHORTEST_PAUSE_SECS, *(waits[path] for path in self._left)))
        await engine.tidy(listing, due, run)
        engine.marks.commit()
        for path in sorted(self._left):
            run.summary.warnings.append(
                f"{escape_surrogates(path)} keeps changing, so it waits for the next run"
            )

    def _is_wanted(self, file: ListedFile) -> bool:
        """Whether it was there at the start. A log may have been rotated since."""
        mark, left = self._engine.marks.get(file.path), self._left
        return left is None or file.path in left or bool(mark and mark.moved_from in left)

    def _judge_emptiness(self, listing: Listing) -> None:
        settings, warnings = self._engine.settings, self._engine.warnings
        # Having nothing to load is normal, and a sender makes the control folder when it needs it.
        loads = settings.control_files
        idle = loads and set(listing.missing) <= {split(loads.directory)[0]}
        if settings.allow_empty or idle:
            self._run.summary.warnings += warnings
        elif warnings:
            self._run.summary.error = (
                f"{'; '.join(warnings)}. If that is normal, set allowEmpty: true"
            )
