"""The names that fields get in an Avro file, and that a source gives back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.source_files import read
from tests.support.tables import avro_schema, output_for, read_avro, write_file, write_files

NAMES = {
    "order_id": "order_id",
    "Cost Total $": "Cost_Total__",
    "2fa": "_2fa",
    "a-b": "a_b",
    "prénom": "pr_nom",
    "Temp °C": "Temp__C",
    "名前": "_u540D_u524D",
    "住所": "_u4F4F_u6240",
    "顧客ID": "_u9867_u5BA2ID",
    "注文ID": "_u6CE8_u6587ID",
    "#": "_u0023",
    "%": "_u0025",
    "🙂": "_U0001F642",
    "": "_",
}
records = st.dictionaries(st.text("aB1_- é名", max_size=3), st.integers(0, 999), min_size=1)


def test_a_name_is_the_same_alone_and_beside_others_in_any_order():
    for names in (list(NAMES), list(NAMES)[::-1], *([name] for name in NAMES)):
        file = write_file("avro", [{name: name for name in names}])
        assert read_avro(file) == [{NAMES[name]: name for name in names}]


def test_names_that_collide_in_one_batch_are_escaped():
    file = write_file("avro", [{"a-b": 1, "a_b": 2, "a b": 3, "a_u0020b": 4, "x": {"$": 5}}])
    assert read_avro(file) == [
        {"a_u002Db": 1, "a_b": 2, "a_u0020b_": 3, "a_u0020b": 4, "x": {"_u0024": 5}}
    ]
    docs = [field.get("doc") for field in avro_schema(file)["fields"]]
    assert docs == ["a-b", None, "a b", None, None]


def test_renaming_makes_no_names_that_differ_only_in_case():
    file = write_file("avro", [{"user-Id": 1, "user_id": 2}])
    assert read_avro(file) == [{"user_u002DId": 1, "user_id": 2}]


@pytest.mark.parametrize("other", ["a_b", "a b", "A_B"])
def test_another_batch_never_changes_a_name(other):
    first, second = [{"in": [{"a-b": 1}]}], [{"in": [{other: 2}]}]
    together = [read_avro(file) for file in write_files("avro", first, second)]
    assert together == [read_avro(write_file("avro", batch)) for batch in (first, second)]


def test_batches_with_other_names_still_share_a_file():
    file = write_file("avro", [{"a-b": 1}], [{"名前": 2}])
    assert read_avro(file) == [{"a_b": 1, "_u540D_u524D": None}, {"a_b": None, "_u540D_u524D": 2}]


@given(records)
def test_any_names_are_legal_whatever_their_order_and_are_read_back(record):
    file = write_file("avro", [record])
    assert read_avro(file) == read_avro(write_file("avro", [dict(reversed(record.items()))]))
    assert read("avro", file) == [record]


@pytest.mark.parametrize("name", ["a" * 300, "1" * 300, "🙂" * 300, '"' * 300, "a\x00" * 300, ""])
def test_the_room_set_aside_for_names_is_enough(name):
    file = write_file("avro", [{name: {name: None}}], compression="none")
    assert len(file) <= output_for("avro").format.overhead(frozenset({(name, name)}))


def file_of_one_row(fields, **spacing):
    """Every field holds the long 1, in the second branch of a union."""
    schema = json.dumps({"type": "record", "name": "Record", "fields": fields}, **spacing).encode()
    size = bytes([len(schema) * 2 % 128 + 128, len(schema) * 2 // 128])
    row, sync = b"\x02\x02" * len(fields), bytes(16)
    header = b"Obj\x01\x02\x16avro.schema" + size + schema + b"\x00" + sync
    return header + bytes([2, 2 * len(row)]) + row + sync


def test_doc_names_a_field_only_in_files_of_our_first_release():
    field, compact = {"name": "order_id", "type": ["null", "long"]}, {"separators": (",", ":")}
    ours = [
        field | {"default": None, "doc": "order id"},
        field | {"name": "__", "default": None, "doc": "名前"},
    ]
    assert read("avro", file_of_one_row(ours, **compact)) == [{"order id": 1, "名前": 1}]
    assert read("avro", file_of_one_row(ours)) == [{"order_id": 1, "__": 1}]
    from_java = [field | {"doc": "order id", "default": None}]
    assert read("avro", file_of_one_row(from_java, **compact)) == [{"order_id": 1}]
