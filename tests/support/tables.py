"""Writing table files without a server, and reading them with readers that did not write them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import duckdb
from avro.datafile import DataFileReader
from avro.io import DatumReader

from app.config.output import OutputSettings
from app.decoding.body import decode_body
from app.formats.pipeline import OutputPipeline
from app.records.arrow.records import ArrowRecords
from app.records.base import Rejects
from tests.support.file_names import any_file

DUCKDB = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def records_of(batch):
    """`batch` is NDJSON as bytes, a list of records, or an Arrow table."""
    if isinstance(batch, list):
        batch = "".join(json.dumps(record) + "\n" for record in batch).encode()
    if isinstance(batch, bytes):
        return decode_body([batch], "application/x-ndjson")[""]
    return ArrowRecords(batch, range(1, batch.num_rows + 1))


def output_for(kind, **settings):
    return OutputPipeline(OutputSettings.model_validate({"format": kind, **settings}))


def write_files(kind, *batches, rejects=None, **settings):
    """Each file's bytes. As in the writer pool, a batch goes to the first file that takes it."""
    output = output_for(kind, **settings)
    layouts, files = {}, []
    for batch in batches:
        for piece in output.prepare(records_of(batch), rejects or Rejects()):
            for encoder in [*layouts, output.format.encoder(any_file)]:
                if (layout := output.format.merge_schema(layouts.get(encoder), piece)) is not None:
                    layouts[encoder] = layout
                    files += encoder.write([piece])
                    break
    files += [file for encoder in layouts for file in encoder.finish()]
    return [b"".join(file.parts) for file in files]


def write_file(kind, *batches, **settings):
    (file,) = write_files(kind, *batches, **settings)
    return file


def query(data, sql, suffix=".parquet"):
    """Runs `sql` in DuckDB with `$file` as a file of `data`, and gives rows as dicts."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file" + suffix)
        path.write_bytes(data)
        result = DUCKDB.execute(sql, {"file": str(path)})
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def read_parquet(data):
    return query(data, "from read_parquet($file)")


def read_avro(data):
    with DataFileReader(io.BytesIO(data), DatumReader()) as reader:
        return list(reader)


def avro_schema(data):
    with DataFileReader(io.BytesIO(data), DatumReader()) as reader:
        return json.loads(reader.meta["avro.schema"])


def read_csv(data, suffix=".csv.gz"):
    """Every cell as text; an empty cell without quotes is None."""
    options = "header=true, all_varchar=true, allow_quoted_nulls=false, "
    options += """delim=',', quote='"', escape='"'"""
    return query(data, f"from read_csv($file, {options}, max_line_size=9000000)", suffix)


def csv_rows(data, **dialect):
    return list(csv.reader(io.StringIO(data.decode(), newline=""), strict=True, **dialect))


READERS = {"parquet": read_parquet, "avro": read_avro, "csv": read_csv}


def without_nulls(value):
    """A table cannot tell a missing field from a null one."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
