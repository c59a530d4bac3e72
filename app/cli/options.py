"""Options and signals that several commands share."""

import argparse
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConfigError

if TYPE_CHECKING:
    from ..config.root import Config
    from ..config.source import AnySource


def add_config(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("SFTPOST_CONFIG")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        default=default,
        required=not default,
        help="the YAML or JSON configuration (or SFTPOST_CONFIG)",
    )


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the source's id")
    add_config(parser)


def source_in(config: "Config", arguments: argparse.Namespace) -> "AnySource":
    sources = {source.id: source for source in config.sources}
    if arguments.source not in sources:
        known = ", ".join(sources) or "none"
        raise ConfigError(f"there is no source {arguments.source!r}; there are: {known}")
    return sources[arguments.source]


def stop_signals() -> list[signal.Signals]:
    """The signals on which `send` and `pull` stop and report. Without SIGHUP under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *hangup]


def port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)
