"""What the user sees on stderr while files are sent."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_RETRY_NOTICE_SECS = 10.0


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a response cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Display:
    """Warnings and, if there is one, the progress bar. Safe to use from many threads."""

    def __init__(self, bar: "Progress | None" = None) -> None:
        self._bar = bar
        self._lock = threading.Lock()
        self._quiet_until = 0.0

    def advance(self, size: int, records: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], advance=size, records=records)

    def warn(self, text: str) -> None:
        with self._lock:
            sys.stderr.write(f"sftpost: {printable(text)}\n")  # rich redraws the bar below this

    def retrying(self, reason: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _RETRY_NOTICE_SECS
            self.warn(f"retrying, as {reason}")


@contextmanager
def display_for(total: int | None) -> Iterator[Display]:
    """Has a progress bar on a terminal. `total` is the files' bytes, if that is known."""
    if not sys.stderr.isatty():
        yield Display()
        return
    from rich import console, progress  # slow to load

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[records]:,} records"),
        console=console.Console(stderr=True, soft_wrap=True),
        redirect_stdout=False,
        transient=True,
    ) as bar:
        bar.add_task("", total=total, records=0)
        yield Display(bar)
