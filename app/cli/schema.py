"""`sftpost schema`."""

import argparse
import asyncio
import sys

import yaml

from ..client.display import warn
from ..runtime import load_config
from ..sources.inspection import sample
from . import add_source_options

add_arguments = add_source_options


def run(arguments: argparse.Namespace) -> int:
    found = asyncio.run(sample(load_config(arguments.config).source(arguments.source)))
    for error in found.errors:
        warn(f"left out {error}")
    extent = "all" if found.is_everything else "the first"
    print(f"# From {extent} {found.records:,} records, in {found.files:,} file(s).")
    print("columns:")
    for name, dtype in found.columns.items():
        column = {"name": name, "type": dtype}
        plain = name.isprintable()
        line = yaml.safe_dump(
            column, default_flow_style=True, allow_unicode=plain, width=sys.maxsize
        )
        print(f"  - {line.strip()}")
    return 0
