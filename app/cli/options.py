"""Options that several commands share."""

import argparse
import os
from pathlib import Path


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


def port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)
