"""Writing a file as a destination does and reading it as a source does, without a server."""

import asyncio
import json
from typing import NamedTuple

from app.config.source_format import FileSettings
from app.decoding.base import ReadContext
from app.errors import MalformedError
from app.records.base import Records, Rejects
from app.sources.blocks import first_byte, read_blocks
from app.sources.listing import ListedFile
from tests.support.file_names import named
from tests.support.tables import output_for, records_of


class Written(NamedTuple):
    name: str
    data: bytes


def written(kind, *batches, **settings):
    """The one file that a destination makes of the batches."""
    output = output_for(kind, **settings)
    name = f"file{output.extension}"
    encoder = output.format.encoder(lambda: named("", name))
    given = [batch if isinstance(batch, Records) else records_of(batch) for batch in batches]
    pieces = [piece for records in given for piece in output.prepare(records, Rejects())]
    (content,) = encoder.write(pieces) + encoder.finish()
    content = output.wrap(content)
    if output.encryptor:
        content = asyncio.run(output.encryptor.encrypt(content))
    return Written(name, b"".join(content.parts))


def reading_for(kind, *, growing=False, resume=None, keep_originals=False, **settings):
    given = FileSettings.model_validate({"format": kind, **settings})
    return ReadContext(given, growing=growing, resume=resume, keep_originals=keep_originals)


def parts_of(data, reading, step=2**18, name="file"):
    file = ListedFile(name, len(data), 0)
    chunks = (data[at : at + step] for at in range(first_byte(file, reading), len(data), step))
    return list(read_blocks(chunks, file, reading, reading.settings))


def _groups(parts):
    return (records for part in parts for records in part.groups.values())


def records_in(parts):
    blocks = (block for records in _groups(parts) for block in records.json_lines(Rejects()))
    return [json.loads(line) for block in blocks for line in block.values()]


def originals_in(parts):
    blocks = (block for records in _groups(parts) for block in records.originals(Rejects()))
    return [value for values, _ in blocks for value in values]


def read(kind, data, step=2**18, name="file", **options):
    """The records, as dicts. A bad one raises its cause."""
    parts = parts_of(data, reading_for(kind, **options), step, name)
    for part in parts:
        if part.rejected:
            raise MalformedError(part.rejected[0].cause)
    return records_in(parts)
