"""Runs the application under uvicorn, and drains it on a signal."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from .. import logs
from ..errors import SftpostError
from ..runtime.lifecycle import Runtime
from ..runtime.malloc_trim import HeapTrimmer
from .app import create_app
from .http_protocol import Http, HttpProtocol, SharedReadBuffer

_BACKLOG = 8192
_TICKS_A_SECOND = 10
_WANTED_DESCRIPTORS = 65_536
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Operators and log rotation send these, and by default each would end the process at once."""


@contextmanager
def listen(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SftpostError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    with listener:
        yield listener


class Server(uvicorn.Server):
    def __init__(self, runtime: Runtime, *, stop_on_sighup: bool = False) -> None:
        """`stop_on_sighup` is for a server that should end with its terminal."""
        self._stop_signals = {signal.SIGQUIT, *([signal.SIGHUP] if stop_on_sighup else [])}
        self._heap = HeapTrimmer(
            [destination.budget for destination in runtime.destinations.values()]
        )
        self._runtime = runtime
        config = uvicorn.Config(
            create_app(runtime),
            http=cast("type[asyncio.Protocol]", partial(HttpProtocol, SharedReadBuffer())),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _allow_many_connections()
        for number in _OTHER_SIGNALS:
            if not callable(signal.getsignal(number)):  # else the embedding program handles it
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        await super().startup(sockets)
        gc.freeze()  # what start-up made lives for ever, and need not be scanned again

    async def on_tick(self, counter: int) -> bool:
        self._heap.trim_if_needed()
        if counter % _TICKS_A_SECOND == 0:
            now = asyncio.get_running_loop().time()
            for connection in list(self.server_state.connections):
                cast("Http", connection).close_if_overdue(now)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's, this does not raise the signal again, so the process exits with 0.
        self.should_exit = True

    def _on_signal(self, number: signal.Signals) -> None:
        if number in self._stop_signals:
            self.should_exit = True
        else:
            logs.info("ignored a signal; SIGTERM stops sftpost", signal=number.name)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The port stays open meanwhile, so that /readyz can say why it takes no more batches.
        logs.info("draining")
        await self._runtime.shut_down()
        await super().shutdown(sockets)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
