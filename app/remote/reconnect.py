"""Keeps one session to a server, and reconnects when it is next needed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar

from ..backoff import Backoff
from ..config.credentials import CredentialError, SecretRef
from ..config.proxy import Proxy
from ..errors import Cause, RemoteError

_RECONNECT_SECS = 0.2
"""The least time from a failed connect to the next. Callers add their own back-off."""


class Session(Protocol):
    """What `ReconnectingSession` needs of a connection."""

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


S = TypeVar("S", bound=Session)


class AuthBackoff:
    """After credentials are refused, leaves the server alone for 30 s, doubling to 15 minutes.

    Partners lock an account after a few failures. Changed credentials are tried at once.
    """

    def __init__(self, credentials_hash: Callable[[], int]) -> None:
        self._credentials_hash = credentials_hash
        self._error: RemoteError | None = None
        self._refused_hash = 0
        self._ends = 0.0
        # No jitter: it shortens a delay, and these delays are the least that the manual promises.
        self._backoff = Backoff(first=30, cap=900, jitter=0)

    def raise_if_refused(self) -> None:
        """Raises the last authentication error again while its back-off lasts."""
        if self._error is None:
            return
        if self._credentials_hash() != self._refused_hash:
            self._error = None
            self._backoff.reset()
        elif asyncio.get_running_loop().time() < self._ends:
            raise self._error.copy()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Records how an attempt to connect ends."""
        credentials = self._credentials_hash()
        try:
            yield
        except RemoteError as error:
            self._error = None
            if error.cause is Cause.SIGN_IN:
                self._error, self._refused_hash = error.copy(), credentials
                self._ends = asyncio.get_running_loop().time() + self._backoff.next_delay()
            raise
        self._error = None
        self._backoff.reset()


class ReconnectingSession(Generic[S]):
    """Shares one session, and one attempt to connect, between all callers."""

    def __init__(
        self, connect: Callable[[], Awaitable[S]], credentials_hash: Callable[[], int]
    ) -> None:
        self._open_session = connect
        self._auth = AuthBackoff(credentials_hash)
        self._session: S | None = None
        self._connecting: asyncio.Task[S | RemoteError] | None = None
        self._connect_after = 0.0

    @property
    def current(self) -> S | None:
        """The open session, if there is one."""
        return None if self._session is None or self._session.closed else self._session

    async def session(self) -> S:
        """The open session, or a new one. Cancelling this leaves the attempt running for others."""
        if session := self.current:
            return session
        self.raise_if_auth_refused()
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        result = await asyncio.shield(self._connecting)
        if isinstance(result, RemoteError):
            raise result.copy()
        return result

    def raise_if_auth_refused(self) -> None:
        self._auth.raise_if_refused()

    async def aclose(self) -> None:
        """Cancels and awaits an attempt to connect, and drops the session."""
        try:
            if connecting := self._connecting:
                connecting.cancel()
                await asyncio.wait([connecting])
        finally:
            self._connecting = None
            if self._session:
                self._session.close()

    async def _connect(self) -> S | RemoteError:
        """Returns its error, so that asyncio logs nothing if every caller has been cancelled."""
        loop = asyncio.get_running_loop()
        if self._session:
            self._session.close()
        try:
            with self._auth.attempt():
                await asyncio.sleep(self._connect_after - loop.time())
                self._session = await self._open_session()
        except RemoteError as error:
            if error.cause is not Cause.SIGN_IN:
                self._connect_after = loop.time() + _RECONNECT_SECS
            return error
        finally:
            self._connecting = None
        return self._session


def hash_secrets(*secrets: SecretRef | None, proxy: Proxy | None) -> int:
    """A value that changes when one of the secrets, or the proxy's password, does."""
    secrets += (proxy.password if proxy else None,)
    with suppress(CredentialError):
        return hash(tuple(secret.read_bytes() for secret in secrets if secret))
    return 0
