"""`sftpost keyscan`."""

import argparse
import asyncio
import sys

from ..config.checks import check_host
from ..errors import ConfigError
from ..remote.ssh.connect import scan_host_keys
from . import port_number

_TIMEOUT_SECS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", metavar="HOST", help="the server's name or address")
    parser.add_argument("--port", type=port_number, default=22, help="its SSH port (default 22)")


def run(arguments: argparse.Namespace) -> int:
    try:
        check_host(arguments.host, "sftp")
    except ValueError as error:
        raise ConfigError(f"HOST {error}") from None
    keys, needs_legacy = asyncio.run(scan_host_keys(arguments.host, arguments.port, _TIMEOUT_SECS))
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
