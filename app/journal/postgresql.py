"""The journal in PostgreSQL, with few round trips and no state in the server's session.

Values are quoted into the text and nothing is prepared. So several statements travel as one,
each is planned for the table's present size, and a pooler may change the session at any commit.
"""

import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import TupleRow
from sqlalchemy import Connection

from ..config.credentials import CredentialError, SecretRef
from ..errors import JournalDownError, JournalUnusableError
from .database import TIMEOUT_SECS, DriverConnection, Store
from .schema import SECOND
from .sql import Statement, Transaction, compiled

_URL = re.compile(r"postgres(ql)?://([^@/?]*@|(?![^/]*@))[^@?]*(\?.*)?")
"""Refuses a password with a bare `@` or `/`, part of which libpq would take for the host."""
_DEFAULTS = {"connect_timeout": 3, "keepalives_idle": 30, "fallback_application_name": "sftpost"}
_LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'sftpost')})"
_SETTINGS = {
    "idle_in_transaction_session_timeout": "3s",  # a paused process must not keep its locks
    "statement_timeout": f"{TIMEOUT_SECS + 1:g}s",  # the server ends what we have given up on
    # Statistics lag behind a table that grows or changes fast, and every statement has an index.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}
_BEGIN = ";".join(
    ["BEGIN ISOLATION LEVEL READ COMMITTED"]
    + [f"SET LOCAL {name} = '{value}'" for name, value in _SETTINGS.items()]
)
_BE_DURABLE = "SET LOCAL synchronous_commit = on"


def read_url(credential: SecretRef) -> dict[str, Any]:
    """Returns libpq's parameters. Its own errors would quote the URL."""
    try:
        url = credential.read().strip()
    except CredentialError as error:
        raise JournalDownError(f"database: {error}") from None
    with suppress(psycopg.Error, ValueError):
        parameters = conninfo_to_dict(url)
        if _URL.fullmatch(url) and re.fullmatch("[0-9,]*", str(parameters.get("port", ""))):
            return parameters
    raise JournalDownError(
        "database: must hold a URL such as postgresql://USER:PASSWORD@HOST:5432/NAME, with any "
        "@, /, ? or % in the password written as %40, %2F, %3F or %25"
    )


class _Interruptible(psycopg.Connection[TupleRow]):
    _socket: socket.socket | None = None
    """A copy, since libpq closes its descriptor after an error and the number is used again."""

    def hold_socket(self) -> None:
        self._socket = socket.socket(fileno=os.dup(self.fileno()))

    def interrupt(self) -> None:
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        if self._socket:
            self._socket.close()


class _BatchedTransaction(Transaction):
    """Holds statements back until a result is needed."""

    is_postgresql = True

    def __init__(self, connection: Connection, now: Callable[[], int], *begin: str) -> None:
        self.now, self._connection = now, connection
        self._driver = cast(_Interruptible, connection.connection.driver_connection)
        self._cursor = psycopg.ClientCursor(self._driver)
        self._held = list(begin)
        self._locked = False

    @property
    def connection(self) -> Connection:
        if self._held:
            self._send()
        return self._connection

    def run(self, statement: Statement, **parameters: object) -> int:
        self.defer(statement, **parameters)
        return self._send().command_tuples or 0

    def fetch(self, statement: Statement, **parameters: object) -> list[Any]:
        self.defer(statement, **parameters)
        result, loader = self._send(), Transformer(self._driver)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def defer(self, statement: Statement, **parameters: object) -> None:
        text, constants = compiled(statement, True)
        self._held.append(self._cursor.mogrify(text, constants | parameters))

    def lock(self) -> None:
        if not self._locked:
            self._held.append(_LOCK)
            self._locked = True

    def commit(self) -> None:
        self._held.append("COMMIT")
        self._send()

    def _send(self) -> PGresult:
        """Returns the last result. A cursor would wait for the GIL several times for each."""
        text, self._held = ";".join(self._held), []
        result = self._driver.pgconn.exec_(text.encode())
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            raise psycopg.OperationalError(result.get_error_message())
        return result


class PostgreSql(Store):
    """A PostgreSQL server, which all replicas share."""

    kind, dialect, driver_error = "postgresql", "postgresql+psycopg", psycopg.Error
    name = "the database"

    def __init__(self, url: SecretRef) -> None:
        self._url = url
        self._offset = super().now() - _monotonic()

    def connect(self) -> DriverConnection:
        parameters: dict[str, Any] = _DEFAULTS | read_url(self._url) | {"client_encoding": "UTF8"}
        try:
            connection = _Interruptible.connect(prepare_threshold=None, **parameters)
        except (psycopg.Error, ValueError) as error:
            reason = re.sub(r"^.*(failed|is bad): +", "", str(error).partition("\n")[0])
            reason = re.sub(r"""["'].*["']""", '"..."', reason)  # parts of the URL
            raise JournalDownError(f"no connection to {self.name}: {reason}") from None
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            advice = "Create one with ENCODING 'UTF8'"
            raise JournalUnusableError(f"{self.name} has the encoding {encoding}. {advice}")
        connection.hold_socket()
        return connection

    def begin(self, connection: Connection, *, write: bool, sync: bool) -> Transaction:
        if "is_lax" not in connection.info:
            setting = connection.exec_driver_sql("SHOW synchronous_commit").scalar()
            connection.info["is_lax"] = setting == "off"
        durable = [_BE_DURABLE] if sync and connection.info["is_lax"] else []
        return _BatchedTransaction(connection, self.now, _BEGIN, *durable)

    def explain(self, error: Exception) -> JournalDownError:
        reason = str(error).partition("\n")[0]  # later lines may quote a row
        return JournalDownError(f"{self.name}: {reason}")

    def now(self) -> int:
        """Setting this machine's clock does not change it."""
        return _monotonic() + self._offset

    def read_clock(self, transaction: Transaction) -> None:
        query = "SELECT extract(epoch FROM clock_timestamp())"
        seconds = transaction.connection.exec_driver_sql(query).scalar_one()
        self._offset = int(seconds * SECOND) - _monotonic()


def _monotonic() -> int:
    return time.monotonic_ns() // 1000
