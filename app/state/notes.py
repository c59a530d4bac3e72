"""Small facts about a source that must survive a restart, such as when a file last arrived."""

from collections.abc import ItemsView
from typing import Generic, TypeVar

import msgspec

from .contents import PATH_ERRORS
from .sqlite import StateDatabase

T = TypeVar("T")


class Notes(Generic[T]):
    """One source's notes on one topic, by key: in memory, and written through as JSON."""

    def __init__(self, database: StateDatabase, source: str, topic: str, cls: type[T]) -> None:
        self._database = database
        self._owner = source, topic
        query = "SELECT key, note FROM notes WHERE source = ? AND topic = ?"
        decode = msgspec.json.Decoder(cls).decode
        rows = database.read(query, *self._owner)
        self._notes: dict[str, T] = {k.decode(errors=PATH_ERRORS): decode(n) for k, n in rows}

    def get(self, key: str) -> T | None:
        return self._notes.get(key)

    def items(self) -> ItemsView[str, T]:
        return self._notes.items()

    def save(self, key: str, note: T) -> None:
        """Writes nothing if the note is unchanged."""
        if self._notes.get(key) != note:
            self._notes[key] = note
            row = *self._owner, key.encode(errors=PATH_ERRORS), msgspec.json.encode(note)
            self._database.write("REPLACE INTO notes VALUES (?, ?, ?, ?)", *row)

    def forget(self, key: str) -> None:
        if self._notes.pop(key, None) is not None:
            statement = "DELETE FROM notes WHERE source = ? AND topic = ? AND key = ?"
            self._database.write(statement, *self._owner, key.encode(errors=PATH_ERRORS))
