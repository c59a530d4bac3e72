"""A write transaction on SQLite, which can run several statements in one call.

After each call to SQLite, the thread waits for the GIL, which a busy event loop is slow to give
up. So the usual commit is a temporary trigger that holds all its statements.
"""

import re
import sqlite3
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from .sql import Call, Statement, Transaction, compiled

_PARAMETER = re.compile(r":(\w+)")


class SqliteWrite(Transaction):
    """It begins with its first statement."""

    def __init__(self, connection: Connection, now: Callable[[], int]) -> None:
        super().__init__(connection, now)
        self._has_begun = False

    @property
    def connection(self) -> Connection:
        self._begin()
        return self._connection

    def run(self, statement: Statement, **parameters: object) -> int:
        self._begin()
        return super().run(statement, **parameters)

    def try_at_once(self, calls: Sequence[Call]) -> bool:
        triggers = self._connection.info.setdefault("triggers", {})
        if (statements := tuple(statement for statement, _ in calls)) not in triggers:
            triggers[statements] = self._create_trigger(f"call_{len(triggers)}", statements)
        text, values = triggers[statements], []
        for statement, parameters in calls:
            values += [
                parameters.get(*constant) for constant in compiled(statement, False)[1].items()
            ]
        try:
            self._cursor.execute(text, values)
        except sqlite3.IntegrityError:
            return False
        return True

    def _create_trigger(self, name: str, statements: Sequence[Statement]) -> str:
        """Returns the statement that runs it, with the parameters of all `statements` in turn."""
        body, columns = "", []
        for index, statement in enumerate(statements):
            text, parameters = compiled(statement, False)
            body += _PARAMETER.sub(rf"new.\1_{index}", text) + ";"
            columns += [f"{parameter}_{index}" for parameter in parameters]
        self._cursor.execute(f"DROP VIEW IF EXISTS temp.{name}")  # from before an error
        self._cursor.execute(f"CREATE TEMP VIEW {name} AS SELECT 0 AS {', 0 AS '.join(columns)}")
        self._cursor.execute(
            f"CREATE TEMP TRIGGER {name} INSTEAD OF INSERT ON {name} BEGIN {body} END"
        )
        return f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})"  # noqa: S608

    def _begin(self) -> None:
        if not self._has_begun:
            self._cursor.execute("BEGIN IMMEDIATE")
            self._has_begun = True
