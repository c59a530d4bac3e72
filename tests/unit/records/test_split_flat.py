"""Cutting alike records at their keys gives the cells that a parser gives, or nothing."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.records.json.split_fields import split_flat_objects

USUAL = '{"a":1,"b":"x","c":null}'
KEYS = st.sampled_from(["a", "b", "c", "é", "", ",", ":", " ", 'q"', "a,", "\\"])
TEXTS = st.lists(st.sampled_from(['"', ":", ",", "b", "c", " ", "\\", "}", "{", "\n"])).map("".join)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
STYLES = st.sampled_from([(",", ":"), (",", ":"), (", ", ": "), (" ,", ": "), (",", " :")])


def cut(usual, odd):
    """Whether the lines were cut. The odd one comes too late for any sample to show it."""
    lines = [usual] * 1000 + [odd, usual]
    found = split_flat_objects("".join(line + "\n" for line in lines).encode(), len(lines))
    if found:
        names, texts = found
        records = [msgspec.json.decode(line, type=dict[str, msgspec.Raw]) for line in lines]
        assert [key for key, _ in json.loads(odd, object_pairs_hook=list)] == names
        assert texts.to_pylist() == [bytes(r[name]).decode() for name in names for r in records]
    return bool(found)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (USUAL, r'{"a":1.10,"b":"say \"x\",\\","c":[1,"c",{}]}'),
        (USUAL, '{"a": -0 ,"b":"é: ü","c":true }'),
        ('{"a": 1, "b b": "x"}', '{"a": null, "b b": ""}'),
        ('{"a":1}', '{"a":"}"}'),
    ],
)
def test_alike_records_are_cut(usual, odd):
    assert cut(usual, odd)


@pytest.mark.parametrize(
    "odd",
    [
        '{"b":"x","a":1,"c":null}',
        '{"a":1,"a":1,"c":null}',
        '{"a":1,"b":"x"}',
        '{"a":{"b":1},"c":null}',
        '{"a":{"x" :1,"b":1},"c":null}',
        '{"a":1,"z"\t:2,"b":"x","c":null}',
        '{"a":["x,",":b"],"c":null}',
        r'{"a":"x,\"b\":","c":null}',
        ' {"a":1,"b":"x","c":null}',
        "{}",
    ],
)
def test_a_record_that_only_looks_alike_is_left_to_the_parser(odd):
    assert not cut(USUAL, odd)


def test_a_key_that_could_stand_between_two_strings_is_left_to_the_parser():
    assert not cut('{"a":1,",":2}', '{"a":["x,",":"]}')


@settings(max_examples=300)
@given(st.lists(KEYS, max_size=3, unique=True), st.lists(VALUES, max_size=3), STYLES, STYLES)
def test_any_values_are_cut_rightly_or_not_at_all(keys, values, style, odd_style):
    usual = json.dumps(dict.fromkeys(keys, 1), separators=style, ensure_ascii=False)
    odd = json.dumps(dict(zip(keys, values, strict=False)), separators=odd_style)
    cut(usual, odd)
