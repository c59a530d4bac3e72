"""`sftpost schema`."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from ..client.display import warn
from ..config.source_format import FileSettings
from ..runtime import load_config
from ..sources.inspection import sample
from . import add_source_options

add_arguments = add_source_options


def run(arguments: argparse.Namespace) -> int:
    source = load_config(arguments.config).source(arguments.source)
    found = asyncio.run(sample(source))
    for error in found.errors:
        warn(f"left out {error}")
    extent = "all" if found.is_everything else "the first"
    print(f"# From {extent} {found.records:,} records, in {found.files:,} file(s).")
    print("columns:")
    for column in _columns(source, found.columns):
        plain = column["name"].isprintable()
        line = yaml.safe_dump(
            column, default_flow_style=True, allow_unicode=plain, width=sys.maxsize
        )
        print(f"  - {line.strip()}")
    return 0


def _columns(source: FileSettings, types: dict[str, str]) -> Iterator[dict[str, Any]]:
    """The columns of fixed width keep their settings, and get a type only if they have none."""
    if source.format != "fixed":
        yield from ({"name": name, "type": dtype} for name, dtype in types.items())
        return
    for column in source.columns or ():
        given = column.model_dump(mode="json", by_alias=True, exclude_unset=True)
        if "type" not in given and column.field in types:
            given["type"] = types[column.field]
            if given["type"] in ("int64", "float64"):  # which are on the right by default
                given.setdefault("align", "left")
        yield given
