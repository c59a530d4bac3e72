"""`sftpost keyscan`."""

import argparse
import asyncio
import os
import sys

from pydantic import ValidationError

from ..config.checks import check_host
from ..config.proxy import Proxy
from ..errors import ConfigError
from ..remote.ssh.connect import scan_host_keys
from . import port_number

_TIMEOUT_SECS = 30
_PROXY_PASSWORD = "SFTPOST_PROXY_PASSWORD"  # noqa: S105 - a variable's name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", metavar="HOST", help="the server's name or address")
    parser.add_argument("--port", type=port_number, default=22, help="its SSH port (default 22)")
    parser.add_argument("--proxy", metavar="URL", help="socks5://HOST:PORT or http://HOST:PORT")
    parser.add_argument(
        "--proxy-username", metavar="USER", help=f"the proxy's user; also set {_PROXY_PASSWORD}"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        check_host(arguments.host, "sftp")
    except ValueError as error:
        raise ConfigError(f"HOST {error}") from None
    scan = scan_host_keys(arguments.host, arguments.port, _TIMEOUT_SECS, _proxy(arguments))
    keys, needs_legacy = asyncio.run(scan)
    print("hostKey:")
    for key in keys:
        print(f"  # {key.fingerprint}\n  - {key.line}")
    if needs_legacy:
        print("legacyAlgorithms: true")
    print(
        "These keys came over the network. Compare a fingerprint with one that the partner gave "
        "you, and keep only the keys that match.",
        file=sys.stderr,
    )
    return 0


def _proxy(arguments: argparse.Namespace) -> Proxy | None:
    given = {"url": arguments.proxy}
    if username := arguments.proxy_username:
        if arguments.proxy is None or not os.environ.get(_PROXY_PASSWORD):
            raise ConfigError(f"--proxy-username needs --proxy, and the variable {_PROXY_PASSWORD}")
        given |= {"username": username, "password": _PROXY_PASSWORD}
    try:
        return None if arguments.proxy is None else Proxy.model_validate(given)
    except ValidationError as error:
        raise ConfigError(f"--proxy: {error.errors()[0]['ctx']['error']}") from None
