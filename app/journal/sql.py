"""Runs SQLAlchemy Core statements that are compiled once, and takes many rows as one parameter.

`Connection.execute` holds the GIL ten times as long as the driver does, and `executemany` waits
for it again after each row. Either would slow the event loop.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    bindparam,
    cast,
    func,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.sql import ClauseElement


@dataclass(frozen=True)
class Sql:
    """The few things that the two databases spell differently."""

    is_postgresql: bool

    def insert(self, table: Table) -> Any:
        """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return postgresql.insert(table) if self.is_postgresql else sqlite.insert(table)

    def rows(self, table: Table, names: Sequence[str] = ()) -> Select[Any]:
        """The parameter `rows`, which holds arrays that start with these or all of the columns."""
        rows = bindparam("rows", type_=Text)
        if self.is_postgresql:
            each = func.jsonb_array_elements(cast(rows, postgresql.JSONB)).table_valued("value")
        else:
            each = func.json_each(rows).table_valued("value")
        cells = []
        for index, name in enumerate(names or table.c.keys()):
            cell: ColumnElement[Any]
            if self.is_postgresql:
                cell = cast(each.c.value.op("->>")(literal_column(str(index))), table.c[name].type)
            else:
                cell = func.json_extract(each.c.value, literal_column(f"'$[{index}]'"))
            cells.append(cell.label(name))
        return select(*cells).where(true())  # SQLite needs a WHERE before ON CONFLICT

    def insert_rows(self, table: Table) -> Any:
        return self.insert(table).from_select(table.c.keys(), self.rows(table))

    def is_listed(self, column: ColumnElement[int]) -> ColumnElement[bool]:
        """Whether the column's value is in the parameter `ids`."""
        ids = bindparam("ids", type_=Text)
        if self.is_postgresql:
            values = func.jsonb_array_elements_text(cast(ids, postgresql.JSONB))
            return column == func.any(
                func.array(select(cast(values, BigInteger)).scalar_subquery())
            )
        return column.in_(select(func.json_each(ids).table_valued("value").c.value))


Statement = Callable[[Sql], ClauseElement]
"""Builds a statement. Its parameters and results may be only integers, text, bytes and null."""
Call = tuple[Statement, dict[str, object]]


def number(name: str) -> ColumnElement[int]:
    return bindparam(name, type_=BigInteger)


def as_json(values: Iterable[object]) -> str:
    """The value of the parameter `rows` or `ids`."""
    return msgspec.json.encode(values if isinstance(values, list) else list(values)).decode()


def stable_hash(*values: object) -> int:
    """It is stored, so it must be the same in every process and release."""
    digest = hashlib.blake2b(ascii(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def storable(text: str) -> str:
    """Escapes NUL and half surrogate pairs, which PostgreSQL refuses."""
    return text if text.isprintable() else "".join(map(_escaped, text))


def _escaped(char: str) -> str:
    return json.dumps(char)[1:-1] if char == "\0" or "\ud800" <= char <= "\udfff" else char


@cache
def compiled(statement: Statement, is_postgresql: bool) -> tuple[str, dict[str, Any]]:
    """Its text, and the values of its constants."""
    dialect: Any = postgresql.psycopg.dialect if is_postgresql else sqlite.dialect
    style = "pyformat" if is_postgresql else "named"
    result: Any = statement(Sql(is_postgresql)).compile(dialect=dialect(paramstyle=style))
    return str(result), result.params


class Transaction:
    """One transaction, in the database's thread. PostgreSQL has a subclass."""

    is_postgresql = False

    def __init__(self, connection: Connection, now: Callable[[], int]) -> None:
        self.now = now
        self._connection = connection
        self._cursor: Any = connection.connection.cursor()

    @property
    def connection(self) -> Connection:
        """For a statement that is built for one call."""
        return self._connection

    def run(self, statement: Statement, **parameters: object) -> int:
        """Returns how many rows it changed."""
        text, constants = compiled(statement, self.is_postgresql)
        return int(self._cursor.execute(text, constants | parameters).rowcount)

    def fetch(self, statement: Statement, **parameters: object) -> list[Any]:
        self.run(statement, **parameters)
        return list(self._cursor.fetchall())

    def defer(self, statement: Statement, **parameters: object) -> None:
        """Runs it before the next statement or the commit, which may save a round trip."""
        self.run(statement, **parameters)

    def try_at_once(self, calls: Sequence[Call]) -> bool:
        """Commits the calls as the whole transaction, if the database has a quicker way to do so.

        False if it has none, or if a call broke a constraint. Nothing is changed then.
        """
        return False

    def lock(self) -> None:
        """Later statements wait for others who called this. SQLite's writers always take turns.

        Call it before a decision that reads rows which another process may change. A process
        that changes only its own rows needs no lock, so replicas usually write in parallel.
        """

    def commit(self) -> None:
        self._connection.connection.commit()
