"""The checks of settings that differ for a local folder and for a bucket."""

import os
from pathlib import Path

from .. import paths


def local_folder(text: str) -> str:
    """The absolute path, so that keys and queued data stay with the folder that it means now."""
    if not text or "\0" in text:
        raise ValueError("must be the path of a folder")
    if "://" in text:
        raise ValueError("must be the path of a folder on this machine, not a URL")
    return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 - it never raises


def key_folder(text: str) -> str:
    """The start of a bucket's keys, with no slash at either end."""
    folder = "" if text == "." else text.strip("/")
    if problem := folder and paths.prefix_problem(f"{folder}/", 0):
        raise ValueError(f"must be a folder in the bucket, such as exports/daily, but {problem}")
    return folder
