"""Reading what landed, with other libraries than those that wrote it."""

import gzip
import io
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import cramjam
import pyarrow as pa


def all_files(folder):
    return sorted(path for path in Path(folder).rglob("*") if not path.is_dir())


def visible_files(folder):
    """The files that a partner would collect."""
    return [path for path in all_files(folder) if not path.name.startswith(".")]


def temporary_files(folder):
    return [path for path in all_files(folder) if path.name.startswith(".")]


def temporary_sizes(folder):
    """The sizes of the temporary files.

    An empty one may stay until the next sweep, because the server can run a dropped
    connection's `open` after the product has cleaned up.
    """
    sizes = []
    for path in temporary_files(folder):
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sizes


def read_bytes(path):
    """A file's content, decompressed as its name says."""
    path = Path(path)
    return _DECOMPRESSORS.get(path.suffix, bytes)(path.read_bytes())


def read_records(path):
    """The records of a JSON or NDJSON file."""
    content = read_bytes(path)
    if ".json" in Path(path).suffixes:
        return json.loads(content)
    return [json.loads(line) for line in content.splitlines()]


def landed_records(folder):
    """The records of all visible files. Names are random, so only each file keeps its order."""
    return [record for path in visible_files(folder) for record in read_records(path)]


def _unzip(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        (entry,) = archive.namelist()
        return archive.read(entry)


def _arrow_reader(codec):
    return lambda data: pa.CompressedInputStream(pa.BufferReader(data), codec).read()


_DECOMPRESSORS = {
    ".gz": gzip.decompress,
    ".zip": _unzip,
    ".zst": _arrow_reader("zstd"),
    ".lz4": _arrow_reader("lz4"),
    ".sz": lambda data: bytes(cramjam.snappy.decompress(data)),
}
