"""Blocks come back from the disk as they were, and are cut alike at each reading."""

import io
import json
import random
from contextlib import aclosing

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.config.source_settings import SourceSettings
from app.decoding.base import ReadContext
from app.records.base import Rejects
from app.sources.block_spool import BlockSpool
from app.sources.blocks import first_byte, read_blocks
from app.sources.listing import ListedFile
from tests.support.service import ndjson

ROWS = [{"n": n, "pad": f"{n}," * (200 + n % 300)} for n in range(2000)]
COLUMNS = [{"name": "n", "type": "int64"}, {"name": "text", "from": "pad"}]
CSV = "n,pad\r\n" + "".join(f'{row["n"]},"{row["pad"]}\n"\r\n' for row in ROWS)


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO(), row_group_size=700)
    return file.getvalue()


def avro():
    fields = [{"name": "n", "type": "long"}, {"name": "pad", "type": ["string", "long"]}]
    fastavro.writer(file := io.BytesIO(), {"type": "record", "name": "Row", "fields": fields}, ROWS)
    return file.getvalue()


CASES = [
    ({"format": "ndjson"}, lambda: ndjson(ROWS)),
    ({"format": "ndjson", "columns": COLUMNS}, lambda: ndjson(ROWS)),
    ({"format": "ndjson", "columns": COLUMNS[:1], "extraFields": "drop"}, lambda: ndjson(ROWS)),
    ({"format": "json"}, lambda: json.dumps(ROWS, indent=1).encode()),
    ({"format": "text"}, lambda: ndjson(ROWS)),
    ({"format": "chunks"}, lambda: ndjson(ROWS)),
    ({"format": "csv", "columns": COLUMNS}, CSV.encode),
    ({"format": "csv", "encoding": "utf-16"}, lambda: CSV.encode("utf-16")),
    ({"format": "parquet"}, parquet),
    ({"format": "avro"}, avro),
]


def blocks_of(given, data, chunk_bytes=2**30, resume=None):
    settings = SourceSettings.model_validate(
        {"id": "a", "destination": "b", "paths": ["."], **given}
    )
    context = ReadContext(settings, columns=settings.columns, resume=resume)
    file = ListedFile("file", len(data), None)
    starts = range(first_byte(file, context), len(data), chunk_bytes)
    chunks = (data[start : start + chunk_bytes] for start in starts)
    return list(read_blocks(chunks, file, context, settings))


def content(block):
    views = [records.json_lines(Rejects()) for records in block.groups.values()]
    lines = [(part.data, list(part.numbers)) for view in views for part in view]
    return block.end, b"".join(data for data, _ in lines), [n for _, ns in lines for n in ns]


@pytest.mark.parametrize(("settings", "make"), CASES)
async def test_blocks_are_the_same_from_the_disk_from_other_chunks_and_when_resumed(
    tmp_path, settings, make
):
    blocks = blocks_of(settings, data := make())
    expected = list(map(content, blocks))
    assert len(expected) > 2
    async with aclosing(BlockSpool(tmp_path, memory_bytes=blocks[0].weight + 2**13)) as spool:
        for number, block in enumerate(blocks):
            block.locate = None
            await spool.add(block, "file", compress=bool(number % 2))
        assert [content(await spool.take("file")) for _ in blocks] == expected
    chunk_bytes = random.Random(len(data)).randrange(1000, 300_000)
    assert list(map(content, blocks_of(settings, data, chunk_bytes))) == expected
    assert list(map(content, blocks_of(settings, data, chunk_bytes, blocks[0].end))) == expected[1:]
