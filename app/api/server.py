"""Runs the application under uvicorn, and drains it on a signal."""

import asyncio
import gc
import resource
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import cast

import uvicorn

from .. import logs
from ..errors import SftpostError
from ..runtime import HeapTrimmer, Runtime
from .app import create_app
from .http_protocol import HttpProtocol, SharedReadBuffer
from .uvicorn_internals import GuardedServer

_BACKLOG = 8192
_WANTED_DESCRIPTORS = 65_536
_GC_THRESHOLD = 10_000
"""At Python's 700, rescanning the requests in flight takes 7% of the CPU time of small batches."""
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Operators and log rotation send these, and by default each would end the process at once."""


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SftpostError(f"cannot listen on {host} port {port}: {error.strerror}") from None


class Server(GuardedServer):
    """Serves a `Runtime` until a signal arrives or `should_exit` is set."""

    def __init__(self, runtime: Runtime, *, stop_on_sighup: bool = False) -> None:
        """`stop_on_sighup` is for a server that should end with its terminal."""
        self._stop_signals = {signal.SIGQUIT, *([signal.SIGHUP] if stop_on_sighup else [])}
        budgets = [destination.budget for destination in runtime.destinations.values()]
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
        super().__init__(config, HeapTrimmer(budgets).trim_if_needed, runtime.shut_down)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _raise_descriptor_limit()
        for number in _OTHER_SIGNALS:
            if not callable(signal.getsignal(number)):  # else the embedding program handles it
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        gc.freeze()  # objects from start-up are never freed, so collections can skip them
        gc.set_threshold(_GC_THRESHOLD)
        await super().serve(sockets)

    def _on_signal(self, number: signal.Signals) -> None:
        if number in self._stop_signals:
            self.should_exit = True
        else:
            logs.info("ignored a signal; SIGTERM stops sftpost", signal=number.name)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
