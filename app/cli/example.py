"""Shows a destination's example file as lines of text, for `sftpost check`."""

import io
import re
from collections.abc import Iterator
from typing import Any

import fastavro
import msgspec
import pyarrow.parquet as pq

from ..config.destination import S3Destination, ServerDestination
from ..delivery.server.directory import RemoteDirectory
from ..destination.example import ExampleFile, ExampleWriter, Sample
from ..errors import SftpostError
from ..formats.charset import Charset, codec_of
from ..schema.made_up import made_up_record

_LAST_LINES = 3
_RECORD_TYPE = "TYPE"
_NOT_NDJSON = re.compile(r"\.(csv|tsv|xml|parquet|avro)(\.\w+)*$", re.IGNORECASE)
_SHOWN_AS = {"\r": "<CR>", "\n": "<LF>", "\t": "<TAB>", "\ufeff": "<BOM>"}


async def example_lines(settings: ServerDestination, sample: Sample | None, most: int) -> list[str]:
    """A heading, then labelled lines. They hold up to `most` lines of each file."""
    heading, writer = f"example for {settings.id}", ExampleWriter(settings)
    if sample or settings.format == "file":
        sample = sample or Sample("example.dat", "", b"example\n")
        heading += f", from {sample.name}"
    else:
        records = [made_up_record(settings, number, Charset(settings).unit) for number in (1, 2)]
        sample = Sample("", "application/x-ndjson", msgspec.json.Encoder().encode_lines(records))
        heading += ", from made-up records"
    if settings.uses("recordType") or "recordType" in settings.prefix_template.names:
        heading += f" and X-Record-Type: {_RECORD_TYPE}"
    try:
        example = await writer.write(sample, _RECORD_TYPE)
    except SftpostError as error:
        return [_visible(f"no {heading}: {error}")]
    finally:
        if writer.output.encryptor:
            await writer.output.encryptor.close()
    rows = _rows(settings, example, writer.output.compression, most)
    return [_visible(line) for line in (heading, *(f"  {label:11}{text}" for label, text in rows))]


def _rows(
    settings: ServerDestination, example: ExampleFile, compression: str, most: int
) -> Iterator[tuple[str, str]]:
    directory = RemoteDirectory(settings)
    client_names = settings.file_per_batch and not settings.file_name
    yield "path", directory.remote(example.path) + " (or X-File-Name)" * client_names
    if settings.rename and not isinstance(settings, S3Destination):
        yield "temporary", directory.remote(directory.temporary_path(example.path))
    if example.zip_entry:
        yield "zip entry", example.zip_entry
    steps = [compression] * (compression != "none") + ["OpenPGP"] * bool(settings.encrypt)
    if settings.format == "file":
        yield "content", ", then ".join(["the bytes as sent", *steps])
    elif settings.format in ("parquet", "avro"):
        yield "content", ", ".join([settings.format, *steps])
        columns = _columns(settings.format, example.content)
        yield "columns", f"{len(columns)}: {', '.join(columns)}"
    else:
        encoding = codec_of(settings).replace("cp125", "windows-125")
        yield "content", ", then ".join([f"{settings.format} in {encoding}", *steps])
        text = example.content.decode(encoding, "backslashreplace")
        yield from _text_rows(text.replace(" ", "·") if settings.format == "fixed" else text, most)
    if "format" not in settings.model_fields_set and _NOT_NDJSON.search(example.path):
        yield "note", "the name suggests another format than the default, ndjson; set format"
    if example.rejected:
        yield "left out", f"{len(example.rejected)}, such as {example.rejected[0]}"
    if example.control_path:
        text = example.control_content.decode()
        yield "control", directory.remote(example.control_path) + " (empty)" * (not text)
        yield from _text_rows(text, most)


def _columns(format_: str, content: bytes) -> list[str]:
    if format_ == "parquet":
        return [f"{field.name} {field.type}" for field in pq.read_schema(io.BytesIO(content))]
    schema: Any = fastavro.reader(io.BytesIO(content)).writer_schema
    return [f"{field['name']} {_avro_type(field['type'])}" for field in schema["fields"]]


def _avro_type(schema: Any) -> str:
    if isinstance(schema, list):
        return " or ".join(_avro_type(each) for each in schema if each != "null") or "null"
    return str(schema.get("logicalType", schema["type"]) if isinstance(schema, dict) else schema)


def _text_rows(text: str, most: int) -> list[tuple[str, str]]:
    rows = [("", f"| {line}") for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    if len(rows) > most:
        rows[most - _LAST_LINES - 1 : -_LAST_LINES] = [("", f"({len(rows) - most + 1} more lines)")]
    return rows


def _visible(line: str) -> str:
    """Also keeps a record or a name from steering the terminal."""
    kept = line.rstrip(" ")
    shown = (c if c.isprintable() else _SHOWN_AS.get(c, f"<{ord(c):02X}>") for c in kept)
    return "".join(shown) + "·" * (len(line) - len(kept))
