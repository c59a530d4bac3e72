"""The `sftpost` command, and what its subcommands share. Each has `add_arguments` and `run`."""

import argparse
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from .. import __version__
from ..errors import ConfigError, SftpostError

COMMANDS = {
    "serve": "Run the service.",
    "demo": "Land a sample batch on an embedded SFTP server, and take in a sample upload.",
    "check": "Validate the configuration, show example files, and test each connection.",
    "keyscan": "Print a server's host keys, ready to paste into the configuration.",
    "send": "Post the records in files of any size to a running service.",
    "put": "Deliver files and folders unchanged, through a running service.",
    "deliveries": "Look up deliveries in a running service's journal.",
    "queue": "Show a running service's queues, or flush or release one.",
    "pull": "Read a source's files once, deliver their records, and exit.",
    "schema": "Print the columns found in a source's files.",
    "account": "Make the secrets of an account on the hosted SFTP server, and print its source.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 failed, 2 wrong command line or configuration."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="sftpost", description="Delivers records and files over SFTP and FTP."
    )
    parser.add_argument("--version", action="version", version=f"sftpost {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        if words[:1] == [name]:  # importing them all would slow the small commands down
            module = _import_command(name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except SftpostError as error:
        for line in str(error).splitlines():
            print(f"sftpost: {line}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 1


def _import_command(name: str) -> ModuleType:
    """Imports without garbage collection, which would take a third of a short command's time.

    The imported objects are never freed, so `freeze` hides them from later collections too.
    """
    gc.disable()
    try:
        return importlib.import_module(f".{name}", __name__)
    finally:
        gc.freeze()
        gc.enable()


def add_config_option(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("SFTPOST_CONFIG")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        default=default,
        required=not default,
        help="the YAML or JSON configuration (or SFTPOST_CONFIG)",
    )


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the source's id")
    add_config_option(parser)


def stop_signals() -> list[signal.Signals]:
    """The signals on which `send`, `put` and `pull` stop and report. Without SIGHUP under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *hangup]


def port_number(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)
