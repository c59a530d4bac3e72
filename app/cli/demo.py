"""`sftpost demo`."""

import argparse
import asyncio
import gzip
import logging
import os
import socket
from contextlib import ExitStack
from pathlib import Path

import httpx
import uvloop

from .. import logs
from ..api.server import Server, listen
from ..config.root import Config, parse
from ..errors import ConfigError, SftpostError
from ..journal.database import Database
from ..journal.journal import Journal
from ..journal.stores import InMemory
from ..metrics import Metrics
from ..remote.sftp.demo_server import HOST, DemoServer, demo_server
from ..runtime import Runtime
from . import port_number

_DEFAULT_PORT = 8080
_KEY_VARIABLE = "SFTPOST_DEMO_KEY"
_SAMPLE = [
    {"order": 1001, "item": "kettle", "price": 24.5},
    {"order": 1002, "item": "teapot", "price": 31},
    {"order": 1003, "item": "crème brûlée torch", "price": 18.99},
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    folder = "where files land (default inbox)"
    parser.add_argument("--dir", type=Path, default="inbox", help=folder)
    parser.add_argument("--port", type=port_number, help="the HTTP port (default 8080 if free)")
    parser.add_argument("--once", action="store_true", help="exit after the sample batch")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.dir.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--dir {arguments.dir}: {error.strerror}") from None
    logs.configure(logging.WARNING)
    with ExitStack() as stack:
        port = _DEFAULT_PORT if arguments.port is None else arguments.port
        try:
            listener = stack.enter_context(listen(HOST, port))
        except SftpostError:
            if arguments.port is not None:
                raise
            listener = stack.enter_context(listen(HOST, 0))
        uvloop.run(_demo(folder, listener, once=arguments.once))
    return 0


async def _demo(folder: Path, listener: socket.socket, *, once: bool) -> None:
    address = f"http://{HOST}:{listener.getsockname()[1]}"
    async with demo_server(folder) as sftp, _runtime(sftp) as runtime:
        print(f"An SFTP server on port {sftp.port} serves {folder}; sftpost is at {address}.\n")
        server = Server(runtime, stop_on_sighup=True)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await _post_sample(f"{address}/v1/destinations/demo/batches", folder)
            if not once:
                print(f"Or open {address}/docs. Ctrl-C stops the demo.", flush=True)
                await serving
        finally:
            server.should_exit = True
            await serving


def _runtime(sftp: DemoServer) -> Runtime:
    os.environ[_KEY_VARIABLE] = sftp.private_key
    server = {"host": HOST, "port": sftp.port, "hostKey": sftp.host_key}
    account = {"username": "demo", "privateKey": _KEY_VARIABLE}
    config = parse({"destinations": [{"id": "demo", "type": "sftp", **server, **account}]})
    return Runtime(config, open_journal=_journal_in_memory)


def _journal_in_memory(config: Config, metrics: Metrics) -> Journal:
    return Journal(Database(InMemory()), config.journal, metrics)


async def _post_sample(url: str, folder: Path) -> None:
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        response = await client.post(url, json=_SAMPLE, headers={"Prefer": "wait=0"})
    if not response.is_success:
        raise SftpostError(f"the sample batch did not land: {response.json()['detail']}")
    print(f"POST {url}\n{response.status_code} {response.text}\n")
    for file in response.json()["files"]:
        path = folder / file["path"]
        print(f"{path} holds:\n{gzip.decompress(path.read_bytes()).decode()}")
    record = '{"hello": "partner"}'
    print(f"While the demo runs, try:\n  curl {url} -H 'Prefer: wait=0' -d '{record}'")
