"""Parquet and Avro files of any type, and what each destination format makes of them."""

import io
import json
import struct
import tempfile
import warnings
from decimal import Decimal
from pathlib import Path

import avro.schema
import pyarrow as pa
import pyarrow.parquet as pq
from avro.datafile import DataFileWriter
from avro.io import DatumWriter

from app.decoding.parquet import thrift
from app.errors import InvalidRecordError
from tests.support.source_files import parts_of, reading_for, written
from tests.support.tables import DUCKDB, csv_rows, query, read_avro


def duckdb_parquet(expression):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        DUCKDB.sql(f"select {expression} as v").write_parquet(str(path))
        return path.read_bytes()


def arrow_parquet(values, **options):
    file = io.BytesIO()
    table = values if isinstance(values, pa.Table) else pa.table({"v": values})
    pq.write_table(table, file, **options)
    return file.getvalue()


def annotated_parquet(values, *, physical=None, **annotation):
    """For types that no writer here has: the footer of a file of plain values is edited.

    The type of every leaf column of fixed-size bytes, or else of the last, is replaced.
    """
    data = arrow_parquet(values, store_schema=False, write_statistics=False, row_group_size=2)
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    _, footer = thrift.ThriftReader(io.BytesIO(data[start:])).field(thrift.STRUCT)
    leaves = [element for element in footer[2][1][1] if 1 in element]
    numbers = {"converted": 6, "scale": 7, "precision": 8}
    for index in [n for n, leaf in enumerate(leaves) if leaf[1][1] == 7] or [-1]:
        for name, value in annotation.items():
            if name == "logical":
                leaves[index][10] = thrift.STRUCT, {value: (thrift.STRUCT, {})}
            else:
                leaves[index][numbers[name]] = thrift.I32, value
        if physical:
            leaves[index][1] = thrift.I32, physical
            for group in footer[4][1][1]:
                group[1][1][1][index][3][1][1] = thrift.I32, physical
    encoded = thrift.encode(thrift.STRUCT, footer)
    return data[:start] + encoded + len(encoded).to_bytes(4, "little") + b"PAR1"


def int96(day, nanos=0):
    """`day` is a date, or a Julian day."""
    return struct.pack("<qi", nanos, day if isinstance(day, int) else day.toordinal() + 1_721_425)


def int96_parquet(values, kind=None):
    return annotated_parquet(pa.array(values, kind or pa.binary(12)), physical=3)


def apache_avro(schema, values, codec="null", *, labelled=None, metadata=None):
    """`labelled` replaces the schema in the header, so that raw values can be given any type."""
    file = io.BytesIO()
    writer = DataFileWriter(file, DatumWriter(), avro.schema.parse(json.dumps(schema)), codec)
    writer.meta.update(metadata or {})
    if labelled:
        writer.meta["avro.schema"] = json.dumps(labelled).encode()
    for value in values:
        writer.append(value)
    writer.flush()
    return file.getvalue()


def record(name, **fields):
    listed = [{"name": key, "type": schema} for key, schema in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def avro_column(schema, *values, labelled=None):
    rows = [{"v": value} for value in values]
    return apache_avro(
        record("Row", v=schema), rows, labelled=labelled and record("Row", v=labelled)
    )


def logical_avro(schema, name, *values, **properties):
    labelled = schema if isinstance(schema, dict) else {"type": schema}
    return avro_column(schema, *values, labelled={**labelled, "logicalType": name, **properties})


def source_records(kind, data):
    parts = parts_of(data, reading_for(kind))
    for row in (row for part in parts for row in part.rejected):
        raise InvalidRecordError(row.cause, record=row.record, field=row.field)
    return [records for part in parts for records in part.groups.values()]


def delivered(kind, batches):
    """The column `v` as another reader sees it. DuckDB gives Parquet's type and text."""
    data = written(kind, *batches, compression="none").data
    if kind == "ndjson":
        return [json.loads(line, parse_float=Decimal)["v"] for line in data.splitlines()]
    if kind == "csv":
        return [cell for (cell,) in csv_rows(data)[1:]]
    if kind == "avro":
        with warnings.catch_warnings(action="ignore"):  # about logical types that it lacks
            return [row["v"] for row in read_avro(data)]
    (name,) = {row["t"] for row in query(data, "select typeof(v) t from read_parquet($file)")}
    value = "epoch_us(v)" if name.endswith("TIME ZONE") else "v"
    return [
        name,
        *(row["v"] for row in query(data, f"select {value}::text v from read_parquet($file)")),
    ]
