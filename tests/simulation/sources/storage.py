"""The two SQLite files in `stateDir`, and what is left of them after `kill -9` or a power cut.

As in SQLite's WAL mode, a kill loses what was not committed. A power cut may also lose the latest
commits, back to the last one that was synced.
"""

import random
import sqlite3
from contextlib import closing

from tests.simulation.tier.store import SharedStore
from tests.simulation.virtual_time import PROCESS


def _after_a_power_cut(contents):
    """Chooses among the last synced content and each later one. Most often it is the first."""
    return random.choice([contents[0], random.choice(contents)])


class StateFile:
    """`sources.sqlite`. Each process works on a copy in memory, and its commits are kept here."""

    def __init__(self, on_step):
        self.on_step = on_step
        self.contents = [b""]  # at the last sync, and after each commit since

    def connect(self, _path, **options):
        connection = sqlite3.connect(":memory:", factory=_StateConnection, **options)
        if self.contents[-1]:
            connection.deserialize(self.contents[-1])
        connection.file, connection.process = self, PROCESS.get()
        return connection

    def sync(self, path):
        """Stands in for `os.fsync`."""
        process = PROCESS.get()
        self.on_step(process, {"sync"}, "before")
        if process.killed_at is None and path.endswith("-wal"):
            del self.contents[:-1]
            self.on_step(process, {"sync"}, "after")

    def lose_power(self):
        self.contents = [_after_a_power_cut(self.contents)]


class _StateConnection(sqlite3.Connection):
    """Reports each commit as the step `save`. `StateDatabase` commits by leaving a `with`."""

    def __exit__(self, *error):
        super().__exit__(*error)
        self.file.on_step(self.process, {"save"}, "before")
        if self.process.killed_at is None:
            self.file.contents.append(self.serialize())
            self.file.on_step(self.process, {"save"}, "after")


class JournalFile(SharedStore):
    """`journal.sqlite`."""

    def __init__(self):
        super().__init__()
        self._earlier = []  # the content before each commit since the last sync

    def attempt(self, replica, work, may_commit, *, sync=True):
        changes, before = self.sqlite.total_changes, None if sync else self.sqlite.serialize()
        outcome = super().attempt(replica, work, may_commit)
        if outcome and self.sqlite.total_changes != changes:  # an empty commit syncs nothing
            self._earlier = [] if sync else [*self._earlier, before]
        return outcome

    def lose_power(self):
        if self._earlier:
            # `deserialize` would crash a connection that has prepared statements.
            with closing(sqlite3.connect(":memory:")) as left:
                left.deserialize(_after_a_power_cut([*self._earlier, self.sqlite.serialize()]))
                left.backup(self.sqlite)
            self._earlier = []

    def is_busy(self):
        """Asks the tables, as the history of the files may hold commits that were lost."""
        unfinished = (
            "SELECT 1 FROM sftpost_deliveries WHERE state = 'landing'",
            "SELECT 1 FROM sftpost_files WHERE state = 'open'",
            *(f"SELECT 1 FROM sftpost_queue_{name}" for name in ("partitions", "uploads")),
        )
        return bool(self.sqlite.execute(" UNION ALL ".join(unfinished)).fetchall())
