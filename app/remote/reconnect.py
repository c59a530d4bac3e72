"""Keeps one session to a server: one reconnect at a time, and patience after a refused sign-in."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from ..errors import Cause, RemoteError

FIRST_SIGN_IN_WAIT = 30.0
LONGEST_SIGN_IN_WAIT = 900.0
_REDIAL_WAIT = 0.2


class Session(Protocol):
    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


S = TypeVar("S", bound=Session)


class ReconnectingSession(Generic[S]):
    def __init__(self, dial: Callable[[], Awaitable[S]], secrets: Callable[[], int]) -> None:
        """`secrets` gives a value that changes when a credential does."""
        self._dial = dial
        self._secrets = secrets
        self._session: S | None = None
        self._dialling: asyncio.Task[S | RemoteError] | None = None
        self._dial_after = 0.0
        self._refusal: RemoteError | None = None
        self._refused_secrets = 0
        self._sign_in_wait = 0.0

    @property
    def current(self) -> S | None:
        return None if self._session is None or self._session.closed else self._session

    async def session(self) -> S:
        if session := self.current:
            return session
        self.raise_if_locked_out()
        self._dialling = self._dialling or asyncio.create_task(self._connect())
        result = await asyncio.shield(self._dialling)
        if isinstance(result, RemoteError):
            raise result.copy()
        return result

    def raise_if_locked_out(self) -> None:
        """Repeats a refused sign-in without asking the server, as partners lock accounts."""
        if self._refusal is None:
            return
        if self._secrets() != self._refused_secrets:
            self._refusal, self._sign_in_wait, self._dial_after = None, 0.0, 0.0
        elif asyncio.get_running_loop().time() < self._dial_after:
            raise self._refusal.copy()

    def close(self) -> None:
        if self._dialling:
            self._dialling.cancel()
        if self._session:
            self._session.close()

    async def _connect(self) -> S | RemoteError:
        loop = asyncio.get_running_loop()
        if self._session:
            self._session.close()
        secrets = self._secrets()
        try:
            await asyncio.sleep(self._dial_after - loop.time())
            self._session = await self._dial()
        except RemoteError as error:
            wait = _REDIAL_WAIT
            if error.cause is Cause.SIGN_IN:
                wait = min(2 * self._sign_in_wait or FIRST_SIGN_IN_WAIT, LONGEST_SIGN_IN_WAIT)
                self._refusal, self._refused_secrets, self._sign_in_wait = error, secrets, wait
            else:
                self._refusal = None
            self._dial_after = loop.time() + wait
            return error
        finally:
            self._dialling = None
        self._refusal, self._sign_in_wait = None, 0.0
        return self._session
