"""A column's `from` and `value`, for every kind of input and output."""

import io
import json
import random
from datetime import date
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.config.columns import ColumnRules
from app.errors import ClientError, ConfigError, InvalidRecordError
from app.formats.table.chunks import DeferredChunk
from app.records.base import Rejects
from app.runtime import load_config
from app.schema.apply import apply_schema, apply_schema_to_groups
from tests.support.bodies import ARROW, NDJSON, arrow_stream, conformed, decode, json_text, texts
from tests.support.file_names import any_file
from tests.support.tables import READERS, output_for, read_parquet, records_of, write_file

COLUMNS = [
    {"name": "Amount", "from": "payment.amount", "type": "decimal(10,2)"},
    {"name": "Date", "from": "paid", "type": "date"},
    {"name": "Kind", "value": "S"},
]
RECORD = {"payment": {"amount": 12.5}, "paid": "2027-01-04"}
ROW = {"Amount": Decimal("12.50"), "Date": date(2027, 1, 4), "Kind": "S"}
TABLE = pa.Table.from_pylist([RECORD])


def parquet_body():
    pq.write_table(TABLE, file := io.BytesIO())
    return file.getvalue()


def avro_body():
    payment = {"type": "record", "name": "p", "fields": [{"name": "amount", "type": "double"}]}
    fields = [{"name": "payment", "type": ["null", payment]}, {"name": "paid", "type": "string"}]
    fastavro.writer(
        file := io.BytesIO(), {"type": "record", "name": "r", "fields": fields}, [RECORD]
    )
    return file.getvalue()


def with_payment(values):
    return arrow_stream(TABLE.set_column(0, "payment", values))


BODIES = {
    "nested JSON": (json.dumps(RECORD), NDJSON),
    "a key with a dot": ('{"paid": "2027-01-04", "payment.amount": "12.5"}', NDJSON),
    "CSV": ("PAID,payment.amount\n2027-01-04,12.5\n", "text/csv"),
    "CSV without a header": ("12.5,2027-01-04\n", "text/csv; header=absent"),
    "Parquet": (parquet_body(), "application/vnd.apache.parquet"),
    "Avro": (avro_body(), "application/avro"),
    "a map": (
        with_payment(pa.array([{"amount": 12.5}], pa.map_(pa.string(), pa.float64()))),
        ARROW,
    ),
    "Arrow's JSON": (with_payment(pa.array(['{"amount": 12.5}'], pa.json_())), ARROW),
}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("body", BODIES)
def test_every_kind_of_input(body):
    assert conformed(*BODIES[body], COLUMNS).typed_rows(Rejects()).table.to_pylist() == [ROW]


@pytest.mark.parametrize("batch", [[RECORD], TABLE], ids=["JSON", "table"])
def test_every_kind_of_output(batch):
    for kind in ("parquet", "avro"):
        assert READERS[kind](write_file(kind, batch, columns=COLUMNS)) == [ROW]
    plain = {"columns": COLUMNS, "compression": "none"}
    assert write_file("csv", batch, **plain) == b"Amount,Date,Kind\r\n12.50,2027-01-04,S\r\n"
    line = b'{"Amount":12.5,"Date":"2027-01-04","Kind":"S"}'
    assert write_file("ndjson", batch, **plain) == line + b"\n"
    assert json.loads(write_file("json", batch, **plain)) == [json.loads(line)]


def test_an_empty_file_has_the_names_of_the_columns():
    output = output_for("csv", columns=COLUMNS, compression="none")
    body = output.empty_file(decode("paid\n")[""], any_file())
    assert b"".join(body.parts) == b"Amount,Date,Kind\r\n"


@pytest.mark.parametrize("body", ["Parquet", "a map"])
def test_a_table_with_several_prefixes(body):
    rules = ColumnRules.model_validate({"columns": COLUMNS})
    groups = apply_schema_to_groups({key: decode(*BODIES[body])[""] for key in "ab"}, rules)
    for records in groups.values():
        converted = apply_schema(records, rules, Rejects())
        assert converted.typed_rows(Rejects()).table.to_pylist() == [ROW]


def test_several_columns_read_one_field():
    kinds = ("string", "int64", "float64", "json", "bool")
    columns = [{"name": kind, "from": "a", "type": kind} for kind in kinds]
    expected = {"string": "1", "int64": "1", "float64": "1", "json": '"1"', "bool": "true"}
    assert texts(conformed('{"a": "1"}', NDJSON, columns)) == [expected]
    assert texts(conformed("1\n", "text/csv; header=absent", columns)) == [expected | {"json": "1"}]


def test_the_members_of_an_object_that_is_read_whole_are_not_extra():
    columns = [{"name": "p", "type": "json"}, {"name": "b", "from": "p.a.b"}]
    record = {"p": {"a": {"b": "x", "c": 1}, "d": 2}}
    for body in ((lines(record), NDJSON), (arrow_stream(pa.Table.from_pylist([record])), ARROW)):
        assert json.loads(json_text(conformed(*body, columns))) == record | {"b": "x"}


@pytest.mark.parametrize("as_table", [False, True])
def test_a_sibling_of_a_nested_field_is_extra(as_table):
    record = RECORD | {"payment": {"amount": 12.5, "fee": 3}}
    batch = pa.Table.from_pylist([record]) if as_table else [record]
    with pytest.raises(InvalidRecordError, match="is not a declared column") as refused:
        write_file("parquet", batch, columns=COLUMNS)
    assert refused.value.field == "payment.fee"
    assert read_parquet(write_file("parquet", batch, columns=COLUMNS, extraFields="drop")) == [ROW]
    appended = write_file("parquet", batch, columns=COLUMNS, extraFields="append")
    assert read_parquet(appended) == [ROW | {"payment.fee": 3}]


@pytest.mark.parametrize("extra", ["refuse", "append"])
@pytest.mark.parametrize(
    ("line", "field", "reason"),
    [
        ('{"payment": {"amount": "x"}}', "payment.amount", "expected decimal"),
        ('{"payment": {}}', "payment.amount", "is required"),
        ('{"payment": {"amount": 1, "amount": 2}}', "payment.amount", "appears 2 times"),
        ('{"payment": {"amount": 1}, "payment.amount": 2}', "payment.amount", "is given twice"),
        ('{"payment": {"amount": 1}, "paid": 5}', "paid", "expected a date"),
        ('{"payment": {"amount": 1}, "Kind": "H"}', "Kind", "has a constant value"),
        ('{"payment": {"amount": 1}, "Date": "x"}', "Date", "has another from"),
    ],
)
def test_a_bad_record_is_left_out_and_its_own_field_is_named(extra, line, field, reason):
    columns, rejects = [COLUMNS[0] | {"required": True}, *COLUMNS[1:]], Rejects(1)
    body = lines(RECORD) + line + "\n" + lines(RECORD | {"payment": {"amount": 7}})
    records = conformed(body, NDJSON, columns, rejects, extraFields=extra)
    assert [row["Amount"] for row in texts(records)] == ["12.5", "7"]
    assert [json.loads(line)["Amount"] for line in json_text(records).splitlines()] == [12.5, 7]
    (error,) = rejects.errors
    assert (error.record, error.field) == (2, field)
    assert reason in error.reason


def test_a_value_in_place_of_an_object_is_refused():
    with pytest.raises(InvalidRecordError, match="is not an object"):
        conformed('{"payment": [{"amount": 1}]}', NDJSON, COLUMNS)


def test_a_destination_reads_what_a_source_has_renamed():
    records = conformed(lines(RECORD), NDJSON, COLUMNS)
    assert list(records.field_values("Kind", Rejects())) == [([b"S"], range(1, 2))]
    rules = ColumnRules.model_validate(
        {"columns": [{"name": "k", "from": "Kind"}], "extraFields": "drop"}
    )
    assert texts(apply_schema(records, rules, Rejects())) == [{"k": "S"}]


def random_object(rng, depth=0):
    def value():
        leaf = rng.choice([None, 1, "x", 'q"\n', True, [1]])
        return random_object(rng, depth + 1) if depth < 2 and rng.random() < 0.6 else leaf

    return {key: value() for key in rng.sample(["a", "b", "a.b"], rng.randint(0, 3))}


def look_up(record, path):
    """The reference: level by level, the first value whose keys join to `path`."""
    level = list(record.items())
    while level:
        if found := [value for name, value in level if name == path and value is not None]:
            return found
        objects = [(name, value) for name, value in level if isinstance(value, dict)]
        level = [(f"{name}.{k}", v) for name, value in objects for k, v in value.items()]
    return [None]


@pytest.mark.parametrize("seed", range(30))
def test_from_finds_what_plain_python_finds(seed):
    rng = random.Random(seed)
    paths = rng.choices(["a", "b.a", "a.b", "a.b.a", "b.a.b", "b.b.b"], k=3)
    columns = [{"name": f"c{n}", "from": path, "type": "json"} for n, path in enumerate(paths)]
    records = [random_object(rng) for _ in range(40)]
    found = conformed(lines(*records), NDJSON, columns, extraFields="drop")
    rows = zip(records, texts(found), json_text(found).splitlines(), strict=True)
    for record, cells, line in rows:
        for n, path in enumerate(paths):
            value = json.loads(cells[f"c{n}"] or "null")
            assert value in look_up(record, path)
            assert value == json.loads(line)[f"c{n}"]


def outcome(output, body):
    try:
        (chunk,) = output.prepare(records_of(body.encode()), Rejects())
    except ClientError as error:
        return str(error), False
    encoder = output.format.encoder(any_file)
    (file,) = encoder.write([chunk]) + encoder.finish()
    data = b"".join(file.parts)
    assert len(data.partition(b"\n")[2]) <= chunk.schema.max_row_bytes
    return data, isinstance(chunk, DeferredChunk)


def test_small_batches_wait_as_text_only_if_they_would_be_accepted():
    columns = [
        {"name": "n", "from": "p.n", "type": "decimal(20,0)", "required": True},
        {"name": "day", "from": "t", "type": "timestamp", "output": {"pattern": "%c" * 40}},
        {"name": "text", "from": "t", "maxLength": 25},
        {"name": "s", "from": "o.s", "maxLength": 2},
        {"name": "k", "value": "k" * 2000},
    ]
    settings = {"columns": columns, "timezone": "Asia/Tokyo", "compression": "none"}
    usual = {"p": {"n": 1}, "t": "2027-01-04T10:00:00Z", "o": {"s": "x"}}
    output = output_for("csv", **settings)
    assert [outcome(output, lines(usual))[1] for _ in range(2)] == [False, True]
    changes = {
        "p": [None, {}, 1, {"n": None}, {"n": "x"}, {"n": "4.00638E+12"}, {"n": 1, "m": 1}],
        "t": [None, 1, "9999-12-31T23:00:00Z", "2027-01-04T10:00:00.123456Z"],
        "o": [None, {}, [], {"s": "long"}, {"s": 1}],
        "p.n": [2],
        "k": ["x"],
    }
    for key, values in changes.items():
        for body in (lines(usual | {key: value}) for value in values):
            assert outcome(output, body)[0] == outcome(output_for("csv", **settings), body)[0]


HTTP = "{id: out, type: http, url: 'http://127.0.0.1:1/', %s}"
ACCOUNT = """type: sftp, host: sftp.example.com, username: acme, password: SECRET,
  hostKey: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtm6nK0fyC7mHf0Zt0eXQ0mJ0cM1c3k9m0pVn8qk2Lr"""
SFTP = "{id: out, " + ACCOUNT + ", %s}"
SOURCE = "{id: in, " + ACCOUNT + ", format: csv, paths: [in], destination: out, %s}"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")

    def load(destination, source=""):
        path = tmp_path / "sftpost.yaml"
        path.write_text(f"destinations: [{destination}]\nsources: [{source}]\n")
        return load_config(path)

    return load


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        *((f"value: {text}", f'"{text}"') for text in "007 1.10 N no 0x1F 1e3 2027-01-04".split()),  # noqa: SIM905
        ('value: ""', '""'),
        ('value: "", type: int64', "null"),
        ("value: 1.10, type: 'decimal(4,2)'", "1.10"),
        ("value: no, type: bool", "false"),
        ("value: 4.1.2027, type: date, pattern: '%d.%m.%Y'", '"2027-01-04"'),
        ("value: '{\"a\": [1]}', type: json", '{"a":[1]}'),
        ("value: AA==, type: bytes", '"AA=="'),
    ],
)
def test_a_value_is_what_was_typed(load, settings, expected):
    (http,) = load(HTTP % f"columns: [{{name: c, {settings}}}]").destinations
    for body in (b"{}\n{}\n", pa.table({"other": [None, None]})):
        records = apply_schema(records_of(body), http.body_format, Rejects())
        assert json_text(records) == f'{{"c":{expected}}}\n' * 2


def test_the_texts_for_booleans_are_what_was_typed(load):
    columns = "[{name: a, type: bool, output: {values: [yes, 0]}}]"
    (sftp,) = load(SFTP % f"format: csv, columns: {columns}").destinations
    assert sftp.columns[0].output.values == ("yes", "0")


@pytest.mark.parametrize(
    ("destination", "source", "message"),
    [
        (HTTP % "columns: [{name: c, value: x, type: int64}]", "", r"\[0\].value: expected int64"),
        (HTTP % "columns: [{name: c, value: abc, maxLength: 2}]", "", "has 3 characters"),
        (HTTP % "columns: [{name: c, value: '', required: true}]", "", "is required"),
        (HTTP % "columns: [{name: c, value: null}]", "", "is blank"),
        (HTTP % "columns: [{name: c, value: [1]}]", "", "put it in quotes"),
        (HTTP % "columns: [{name: c, value: x, from: y}]", "", "both from and value"),
        (HTTP % "columns: [{name: c, from: __source}]", "", "own key"),
        (HTTP % "columns: [{name: c, type: bool, output: {values: [Y, N]}}]", "", "csv or fixed"),
        (SFTP % "format: text, columns: [{name: c, value: x}]", "", "writes one field"),
        (SFTP % "format: csv, columns: [{name: c, width: 3}]", "", "needs format fixed"),
        (SFTP % "format: bytes", SOURCE % "columns: [{name: c, from: d}]", "as they were read"),
        (SFTP % "format: csv", SOURCE % "columns: [{name: c, value: x, type: date}]", "a date"),
        (
            SFTP % "format: csv",
            SOURCE % "columns: [{name: c, type: date, output: {pattern: '%d'}}]",
            "only to a destination",
        ),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(load, destination, source, message):
    with pytest.raises(ConfigError, match=message):
        load(destination, source)
