"""Warnings and the progress bar, on stderr. Safe to use from many threads."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int, int], None]
"""Moves the progress bar on by a number of bytes, and sets its count of records or files."""

_stderr_lock = threading.Lock()


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a response cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: list[list[object]]) -> Iterator[str]:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def warn(text: str) -> None:
    with _stderr_lock:
        sys.stderr.write(f"sftpost: {printable(text)}\n")  # rich redraws the bar below this


@contextmanager
def progress_bar(total_bytes: int | None, noun: str = "records") -> Iterator[Advance]:
    """Shows a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda size, count: None
        return
    from rich import console, progress  # slow to load

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[count]:,} " + noun),
        console=console.Console(stderr=True, soft_wrap=True),
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total_bytes, count=0)
        yield lambda size, count: bar.update(task, advance=size, count=count)
