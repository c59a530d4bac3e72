"""Words a change of setting for whoever has to make it: an HTTP client, an operator or `send`.

Join a hint to its message with `+`, not an f-string, so that the error also holds it as data.
"""

import json
from typing import Literal

from ..errors import Hint, HintedText

Origin = Literal["body", "source", "send"]
"""Where the bytes come from: a request body, a source's file, or a file of `sftpost send`."""

_SOURCE_VALUES = {"absent": "false", "present": "true"}


def parameter_hint(text: str, name: str, value: str | None = None) -> str:
    """`text`, marked as the words that advise the Content-Type parameter `name`."""
    return HintedText.of(text, Hint(name, value, text))


def setting_hint(origin: Origin, name: str, value: str) -> str:
    """`name` and `value` are those of the Content-Type parameter. The value NAME is a placeholder.

    `send` gets the parameter too, and `client/report.py` turns it into an option.
    """
    if origin != "source":
        quoted = value if value.replace("-", "").replace("+", "").isalnum() else f'"{value}"'
        text = f"add `; {name}={quoted}` to Content-Type"
        return parameter_hint(text, name, None if value == "NAME" else value)
    value = json.dumps(value) if name == "delimiter" else _SOURCE_VALUES.get(value, value)
    return f"set `{'encoding' if name == 'charset' else name}: {value}` on the source"


def compression_hint(origin: Origin, codec: str) -> str:
    if origin == "source":
        return f"set `compression: {codec}` on the source"
    if origin == "send":
        return f"use --unpack {codec}"
    if codec == "zip":
        return "post the file that is in it"
    return f"send `Content-Encoding: {'x-snappy-framed' if codec == 'snappy' else codec}`"
