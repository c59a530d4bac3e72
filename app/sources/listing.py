"""What a listing of a source's server holds."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..errors import ConnectionLostError, RemoteError

T = TypeVar("T")

CLAIM = ".sftpost-claimed-"
"""With eight hex digits and a dash, goes before the name of a file that is being removed."""

_CLAIMED = re.compile(rf"(?<![^/]){re.escape(CLAIM)}[0-9a-f]{{8}}-(?=[^/]+\Z)")

Version = tuple[int, float | None]
"""A file's size and modification time."""


class ListedFile(NamedTuple):
    path: str
    size: int
    modified: float | None

    @property
    def version(self) -> Version:
        return self.size, self.modified

    @property
    def name(self) -> str:
        """The path that the file's owner gave it."""
        return unclaimed(self.path)


def unclaimed(path: str) -> str:
    return _CLAIMED.sub("", path) if CLAIM in path else path


@dataclass
class Listing:
    files: dict[str, ListedFile] = field(default_factory=dict)
    """By path, in the order in which they are to be read."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The paths that could not be listed or examined, and why."""
    missing: list[str] = field(default_factory=list)
    """The paths that do not exist."""
    unmatched: list[str] = field(default_factory=list)
    """The other globs that matched nothing."""
    truncated: list[str] = field(default_factory=list)
    """The folders of which the server listed only a part. They are `unreadable` too."""
    outside: set[str] = field(default_factory=set)
    """The files that only links lead to, which are read but never removed."""
    linked: set[str] = field(default_factory=set)
    """The files that a link or a second path leads to, so that their path here may change."""
    unfinished: dict[str, float | None] = field(default_factory=dict)
    """What was skipped for having the name of an unfinished upload, and its time."""

    @property
    def warnings(self) -> list[str]:
        missing = [f"{path} does not exist" for path in self.missing]
        return missing + [f"{pattern} matches no file" for pattern in self.unmatched]

    def lacks(self, path: str) -> bool:
        """Whether the file is known to be gone."""
        # A folder that is missing may only be unmounted, or renamed for a moment.
        hidden = [*self.unreadable, *(folder for folder in self.missing if folder != path)]
        is_there = path in self.files or path in self.unfinished
        return not is_there and not any(is_within(path, p) for p in hidden)


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder.rstrip("/") + "/")


async def each(work: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int) -> None:
    """Does the work for every item, a few at a time. The first error ends them all."""
    rest = iter(items)

    async def worker() -> None:
        for item in rest:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def concerns_server(error: RemoteError) -> bool:
    """Whether the failure is not that of one file or folder."""
    return isinstance(error, ConnectionLostError) or error.cause in ("sign_in", "host_key")


async def unless_refused(request: Awaitable[T], otherwise: T) -> T:
    """Gives `otherwise` if the server refuses, and raises if the server itself fails."""
    try:
        return await request
    except RemoteError as error:
        if concerns_server(error):
            raise
        return otherwise
