"""Request bodies through the decoders and the columns step, without a server."""

import json
from decimal import Decimal

import pyarrow as pa

from app.config.columns import ColumnRules
from app.decoding.body import decode_body
from app.records.base import Rejects
from app.schema.apply import apply_schema

ARROW = "application/vnd.apache.arrow.stream"
NDJSON = "application/x-ndjson"
PARQUET = "application/vnd.apache.parquet"
AVRO = "application/avro"


def decode(body, content_type="text/csv", **options):
    """The records by prefix; those that carry none are under the empty one."""
    return decode_body([body.encode() if isinstance(body, str) else body], content_type, **options)


def conformed(body, content_type, columns, rejects=None, **settings):
    rules = ColumnRules.model_validate({"columns": columns, **settings})
    rejects = rejects or Rejects()
    records = decode(body, content_type, rejects=rejects, columns=rules.columns)[""]
    return apply_schema(records, rules, rejects)


def json_text(records, rejects=None):
    return b"".join(block.data for block in records.json_lines(rejects or Rejects())).decode()


def objects(records, rejects=None):
    lines = json_text(records, rejects).split("\n")[:-1]
    return [json.loads(line, parse_float=Decimal, parse_constant=_not_json) for line in lines]


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def texts(records, rejects=None):
    return [
        row for rows in records.text_rows(rejects or Rejects()) for row in rows.table.to_pylist()
    ]


def arrow_stream(table, rows_per_batch=None, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows_per_batch)
    return sink.getvalue().to_pybytes()
