"""`sftpost serve`."""

import argparse
import os
import socket

import uvloop

from .. import logs
from ..api.auth import check_listening_host
from ..api.server import Server, listen
from ..config.root import Config
from ..runtime import Runtime, load_config
from . import add_config_option, port_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument(
        "--host",
        default=os.environ.get("SFTPOST_HOST") or "127.0.0.1",
        help="the address to listen on (or SFTPOST_HOST; default 127.0.0.1)",
    )
    # Kubernetes sets SFTPOST_PORT=tcp://... in every pod near a Service named sftpost.
    port = os.environ.get("SFTPOST_PORT", "")
    parser.add_argument(
        "--port",
        type=port_number,
        default=port if port and not port.startswith("tcp://") else "8080",
        help="the port to listen on (or SFTPOST_PORT; default 8080)",
    )


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    check_listening_host(config, arguments.host)
    logs.configure()
    with listen(arguments.host, arguments.port) as listener:
        uvloop.run(_serve(config, listener))
    return 0


async def _serve(config: Config, listener: socket.socket) -> None:
    async with Runtime(config) as runtime:
        host, port = listener.getsockname()[:2]
        logs.info("listening", host=host, port=port, destinations=list(runtime.destinations))
        await Server(runtime).serve([listener])
