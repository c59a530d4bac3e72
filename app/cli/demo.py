"""`sftpost demo`."""

import argparse
import asyncio
import gzip
import logging
import os
import secrets
import socket
import tempfile
from contextlib import ExitStack
from functools import partial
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
from ..remote.sftp.demo_server import HOST, DemoServer, demo_server, demo_upload
from ..runtime import Runtime
from . import port_number

_DEFAULT_PORT = 8080
_KEY_VARIABLE = "SFTPOST_DEMO_KEY"
_PASSWORD_VARIABLE = "SFTPOST_DEMO_PASSWORD"  # noqa: S105 - a variable's name
_UPLOAD = "order,item\n1004,whisk\n1005,ladle\n"
_UPLOAD_PREFIX = "uploads/"
_SAMPLE = [
    {"order": 1001, "item": "kettle", "price": 24.5},
    {"order": 1002, "item": "teapot", "price": 31},
    {"order": 1003, "item": "crème brûlée torch", "price": 18.99},
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    folder = "where files land (default inbox)"
    parser.add_argument("--dir", type=Path, default="inbox", help=folder)
    parser.add_argument("--port", type=port_number, help="the HTTP port (default 8080 if free)")
    parser.add_argument("--once", action="store_true", help="exit after the samples")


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
        state = stack.enter_context(tempfile.TemporaryDirectory(prefix="sftpost-demo-"))
        uvloop.run(_demo(folder, state, listener, once=arguments.once))
    return 0


async def _demo(folder: Path, state: str, listener: socket.socket, *, once: bool) -> None:
    address = f"http://{HOST}:{listener.getsockname()[1]}"
    async with demo_server(folder) as sftp, _runtime(sftp, state) as runtime:
        print(f"An SFTP server on port {sftp.port} serves {folder}; sftpost is at {address}.\n")
        server = Server(runtime, stop_on_sighup=True)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await _post_sample(url := f"{address}/v1/destinations/demo/batches", folder)
            _print_things_to_try(url, await _upload_sample(runtime, folder))
            if not once:
                print(f"Or open {address}/docs. Ctrl-C stops the demo.", flush=True)
                await serving
        finally:
            server.should_exit = True
            await serving


def _runtime(sftp: DemoServer, state: str) -> Runtime:
    os.environ[_KEY_VARIABLE] = sftp.private_key
    server = {"host": HOST, "port": sftp.port, "hostKey": sftp.host_key}
    account = {"username": "demo", "privateKey": _KEY_VARIABLE}
    destination = {"id": "demo", "type": "sftp", **server, **account}
    os.environ[_PASSWORD_VARIABLE] = secrets.token_hex(8)
    source = {"id": "uploads", "type": "hosted", "username": "demo", "password": _PASSWORD_VARIABLE}
    source |= {"format": "csv", "destination": "demo", "prefix": _UPLOAD_PREFIX}
    config = parse({"destinations": [destination], "sources": [source], "stateDir": state})
    any_port = config.server.model_copy(update={"port": 0})
    config = config.model_copy(update={"server": any_port})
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
        _print_file(folder / file["path"])


async def _upload_sample(runtime: Runtime, folder: Path) -> int:
    """Returns the hosted server's port."""
    assert runtime.hosting.server
    port, source = runtime.hosting.server.port, runtime.sources["uploads"]
    landed = partial((folder / _UPLOAD_PREFIX).rglob, "*.gz")
    earlier = set(landed())
    await demo_upload(port, "demo", os.environ[_PASSWORD_VARIABLE], "orders.csv", _UPLOAD.encode())
    print(f"A partner uploads orders.csv to sftpost's own SFTP server, on port {port}:\n{_UPLOAD}")
    run = source.request_run()
    while run.state == "running" and not source.last_error:  # noqa: ASYNC110 - a run has no event
        await asyncio.sleep(0.02)
    if not (files := sorted(set(landed()) - earlier)):
        reason = source.last_error.message if source.last_error else run.error
        raise SftpostError(f"the sample upload did not land: {reason}")
    for path in files:
        _print_file(path)
    return port


def _print_file(path: Path) -> None:
    print(f"{path} holds:\n{gzip.decompress(path.read_bytes()).decode()}")


def _print_things_to_try(url: str, port: int) -> None:
    record = '{"hello": "partner"}'
    print(f"While the demo runs, try:\n  curl {url} -H 'Prefer: wait=0' -d '{record}'")
    # The host key is new at each start, so it is kept out of the user's known_hosts.
    options = f"-P {port} -o UserKnownHostsFile=/dev/null"
    password = os.environ[_PASSWORD_VARIABLE]
    print(f"  sftp {options} demo@{HOST}  # password {password}; then: put FILE.csv")
