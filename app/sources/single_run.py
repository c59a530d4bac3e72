"""A run that ends: for `pull`, a request through the API, or a time of `schedule`."""

from ..state.history import ActiveRun, escape_surrogates
from .listing import ListedFile, Listing
from .poller import Poller, StabilityTracker

_MAX_PASSES = 10
"""How often a single run looks at files that keep changing."""
_MIN_PASS_INTERVAL_SECS = 0.05


class SingleRun:
    """Makes passes until the files that were due at the first one have landed."""

    def __init__(self, poller: Poller, run: ActiveRun, *, only_retries: bool = False) -> None:
        """With `only_retries`, it reads only what an earlier run could not list, read or send."""
        self._context = poller.context
        self._poller = poller
        self._run = run
        self._stability = StabilityTracker(poller.context, trust_file_times=True)
        self._remaining: set[str] | None = None
        self._passes = 0
        self._is_retried = poller.retry_filter() if only_retries else None
        if not only_retries:
            poller.reset_backoffs()

    async def resume(self) -> None:
        """If this raises, it may be called again."""
        poller, run, checkpoints = self._poller, self._run, self._context.checkpoints
        while True:
            await checkpoints.settle()
            listing, due = await poller.find_due(self._stability, run)
            if is_first := self._remaining is None:
                self._report_missing(listing)
            due = {file: delay for file, delay in due.items() if self._is_wanted(file)}
            self._remaining = {file.path for file in due}
            # If any file has to wait at the first pass, all do, which keeps them in order.
            if not (is_first and any(due.values())):
                ready = [file for file in due if not due[file]]
                try:
                    await poller.deliver(ready, listing, run)
                    await checkpoints.settle()
                finally:
                    self._remaining -= {file.path for file in ready if poller.is_done(file)}
            self._passes += 1
            if not self._remaining or self._passes >= _MAX_PASSES:
                break
            await self._context.clock.sleep(max(_MIN_PASS_INTERVAL_SECS, *due.values()))
        # A file that came during the run waits for the next, which is no cause for an alert.
        checkpoints.expect(file for file in due if not poller.is_done(file))
        await poller.clean_up(listing, due, run)
        await self._context.states.sync()
        for path in map(escape_surrogates, sorted(self._remaining)):
            run.summary.warnings.append(f"{path} keeps changing, so it waits for the next run")

    def _is_wanted(self, file: ListedFile) -> bool:
        """Whether it was due at the first pass, perhaps as a log that has been rotated since."""
        state, paths = self._context.states.get(file.path), self._remaining
        if paths is None:
            return not self._is_retried or self._is_retried(file.path)
        return file.path in paths or bool(state and state.moved_from in paths)

    def _report_missing(self, listing: Listing) -> None:
        summary, warnings = self._run.summary, self._poller.status.warnings
        if self._run.is_poll or self._poller.strategy.may_be_empty(listing):
            summary.warnings += warnings
        elif warnings:
            summary.error = f"{'; '.join(warnings)}. If that is normal, set allowEmpty: true"
