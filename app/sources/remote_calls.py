"""Calls to a source's server: running several at once, and telling what a failure means."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from ..errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ..tasks import cancel_and_wait

T = TypeVar("T")
_REFUSAL_RETRIES = 2


def raise_if_server_failure(error: Exception) -> None:
    """Raises `error` if the connection or the login failed, rather than one file or folder."""
    is_login = isinstance(error, RemoteError) and error.cause in (Cause.SIGN_IN, Cause.HOST_KEY)
    if is_login or isinstance(error, ConnectionLostError):
        raise error


async def unless_refused(request: Awaitable[T], default: T) -> T:
    """Returns `default` if the server refuses the request. Raises if the server itself fails."""
    try:
        return await request
    except RemoteError as error:
        raise_if_server_failure(error)
        return default


async def retry_if_refused(request: Callable[[], Awaitable[T]]) -> T:
    """Tries up to three times, as a refusal that gives no reason may pass."""
    for _ in range(_REFUSAL_RETRIES):
        try:
            return await request()
        except ServerRefusalError as error:
            if type(error) is not ServerRefusalError:
                raise
    return await request()


async def for_each(work: Callable[[T], Awaitable[None]], items: Collection[T], limit: int) -> None:
    """Awaits `work` for every item, `limit` at a time. The first error cancels the rest."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(min(limit, len(items)))]
    try:
        await asyncio.gather(*workers)
    finally:
        await cancel_and_wait(workers)
