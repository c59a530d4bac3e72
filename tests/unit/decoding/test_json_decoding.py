import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.config.columns import OWN_KEYS
from app.decoding.body import decode_body
from app.decoding.json import reader
from app.errors import InvalidRecordError, MalformedError, TooLargeError
from app.records.base import BLOCK_BYTES, Rejects

NDJSON, JSON = "application/x-ndjson", "application/json"


def decode(body, content_type=JSON, rejects=None, chunk=2**30):
    """The lines of each prefix."""
    chunks = [body[at : at + chunk] for at in range(0, len(body), chunk)]
    groups = decode_body(chunks, content_type, "default/", rejects)
    return {
        prefix: [line for block in records.json_lines(Rejects()) for line in block.values()]
        for prefix, records in groups.items()
    }


@pytest.mark.parametrize(
    "body",
    [
        b'{"a":1}\n{"b":2}\n',
        b'\xef\xbb\xbf\r\n{"a":1}\r\n \r\n{"b":2}',
        b'[{"a":1},{"b":2}]',
        b'[\n  {\n "a": 1\n },\r\n {\n"b" :2}\n]\n',
        b'{"records":[{"a":1},{"b":2}]}',
    ],
)
@pytest.mark.parametrize("content_type", [JSON, "", "application/x-www-form-urlencoded"])
def test_each_shape_of_json_body_gives_the_same_records(body, content_type):
    assert decode(body, content_type, chunk=3) == {"default/": [b'{"a":1}', b'{"b":2}']}


@pytest.mark.parametrize("body", [b'{"records":[{}],"n":1}', b'{"records":5}'])
def test_an_object_that_only_resembles_an_envelope_is_one_record(body):
    assert decode(body) == {"default/": [body]}


@pytest.mark.parametrize("body", [b"", b" \n\n", b"[]", b'{"records":[]}'])
def test_empty_batches(body):
    assert not any(decode(body).values())


@pytest.mark.parametrize(
    "mark", [b"", b'"__source":{"x":[1]},', b'"__destination":{"prefix":null},']
)
def test_digits_key_order_and_repeated_keys_are_kept(mark):
    members = b'"z":1.10,"a":-0,"z":1E+999,"big":123456789012345678901234567890,"s":"\\u00e9"'
    assert decode(b"{" + mark + members + b"}") == {"default/": [b"{" + members + b"}"]}


def test_the_prefix_comes_from_the_record_then_the_envelope():
    records = [
        {"n": 1, "__destination": {"prefix": "own/"}},
        {"__destination.prefix": "", "n": 2},
        {"n": 3, "__destination": None},
        {"n": 4, "__destination.prefix": "envelope/"},
        {"n": 5},
    ]
    body = json.dumps({"records": records, "__destination": {"prefix": "envelope/"}}).encode()
    numbers = {p: [json.loads(line)["n"] for line in lines] for p, lines in decode(body).items()}
    assert numbers == {"own/": [1], "": [2], "envelope/": [3, 4, 5]}


def test_a_key_in_escapes_counts_and_a_nested_one_does_not():
    nested = b'"x":{"__destination":{"prefix":"no/"}}'
    body = b'{%b,"\\u005f_destination":{"prefix":"yes/"}}' % nested
    assert decode(body) == {"yes/": [b"{%b}" % nested]}


tricky_text = (
    st.sampled_from([*sorted(OWN_KEYS), "prefix", 'x"__destination', "}", ",", "é"]) | st.text()
)
values = st.recursive(
    st.none() | st.integers() | tricky_text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(tricky_text, inner, max_size=2),
    max_leaves=4,
)
prefixes = st.sampled_from([None, "", "a/", 'b"}/'])


@st.composite
def marked_records(draw):
    plain = draw(
        st.dictionaries(tricky_text.filter(lambda k: k not in OWN_KEYS), values, max_size=3)
    )
    prefix = draw(prefixes)
    members = list(plain.items())
    mark = draw(
        st.sampled_from([("__destination", {"prefix": prefix}), ("__destination.prefix", prefix)])
    )
    if prefix is not None or draw(st.booleans()):
        members.insert(draw(st.integers(0, len(members))), mark)
    if draw(st.booleans()):
        source = draw(st.sampled_from(["__source", "__source.bytes"])), draw(values)
        members.insert(draw(st.integers(0, len(members))), source)
    return dict(members), plain, "default/" if prefix is None else prefix


@pytest.mark.slow
@given(
    st.lists(marked_records(), max_size=4),
    st.sampled_from([(",", ":"), (", ", ": "), ("\t, ", " :")]),
)
def test_cutting_marks_out_changes_nothing_else(records, separators):
    body = "\n".join(json.dumps(sent, separators=separators) for sent, _, _ in records).encode()
    expected = {}
    for _, plain, prefix in records:
        expected.setdefault(prefix, []).append(list(plain.items()))
    found = decode(body, NDJSON)
    assert {p: [list(json.loads(x).items()) for x in found[p]] for p in found} == expected


@given(st.lists(values, max_size=30), st.integers(1, 40))
def test_an_array_is_cut_only_between_its_elements(elements, window):
    text = json.dumps([{"k": element} for element in elements]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_WINDOW", window + 1)
        blocks = list(reader.elements(text[at : at + 7] for at in range(0, len(text), 7)))
    assert [json.loads(bytes(value))["k"] for block in blocks for value in block] == elements


@pytest.mark.parametrize(
    ("body", "content_type", "error", "record", "words"),
    [
        (b'{}\n\n{"a":}\n', NDJSON, MalformedError, 2, "malformed JSON"),
        (b'{} {}\n{"a":\n1}\n', NDJSON, MalformedError, 1, "trailing"),
        (b'{}\n{"a":"\xff"}', NDJSON, MalformedError, 2, "UTF-8"),
        (b'{}\n{"a":NaN}', NDJSON, MalformedError, 2, "no NaN"),
        (b'[{},{"a":-Infinity}]', JSON, MalformedError, 2, "no NaN or Infinity"),
        (b'{"a":1 // one\n}', JSON, MalformedError, 1, "no comments"),
        (b'{"a":"\\ud83d"}', NDJSON, MalformedError, 1, "surrogate"),
        (b'{"a":"\\ud83d and more text"}', JSON, MalformedError, 1, "surrogate"),
        (b"\x1f\x8b\x08\x00", JSON, MalformedError, None, "Content-Encoding"),
        (b"\x1f\x8b\x08\x00", NDJSON, MalformedError, None, "Content-Encoding"),
        (b'{ ,"__destination":{"prefix":"a/"}}', NDJSON, MalformedError, 1, "malformed"),
        (b'{"a":[1,"__destination":{}}', NDJSON, MalformedError, 1, "malformed"),
        (b'{"a":1,"__destination":{}}\n":{}}', NDJSON, MalformedError, 2, "malformed"),
        (b"{'a':1}", JSON, MalformedError, 1, "double quotes"),
        (b'{"a":1}\r{"a":2}\n', NDJSON, MalformedError, 1, "CR alone"),
        (b'[\n{"a":1}\n]', NDJSON, MalformedError, 1, "whole record on each line"),
        (b'{"a":1}{"a":2}', JSON, MalformedError, 1, "--data-binary"),
        (b"{}\n[1]", NDJSON, InvalidRecordError, 2, "must be a JSON object"),
        (b'[{},{"a":[1,2]},{"a":x}]', JSON, MalformedError, 3, "malformed JSON"),
        (b'[{},{"a":1', JSON, MalformedError, 2, "truncated"),
        (b"[{},7]", JSON, InvalidRecordError, 2, "must be a JSON object"),
        (b'{"__destination":{"prefix":7}}', JSON, InvalidRecordError, 1, "must be a string"),
        (b'{"records":[{"a":1}],"records":[{}]}', JSON, MalformedError, None, "more than one"),
        ("{}".encode("utf-16"), JSON, MalformedError, None, "UTF-16"),
        pytest.param(b'{"a":' + b"[" * 10**6, NDJSON, TooLargeError, 1, "nests", id="deep"),
    ],
)
def test_a_refusal_names_the_record_and_the_cause(body, content_type, error, record, words):
    with pytest.raises(error, match=words) as refused:
        decode(body, content_type)
    assert refused.value.record == record


def test_records_are_counted_across_blocks():
    good = b'{"padding":"' + b"x" * 1000 + b'"}'
    for body in (b"\n".join([good] * 3000 + [b"{"]), b"[" + b",".join([good] * 3000 + [b"{]"])):
        with pytest.raises(MalformedError) as refused:
            decode(body, chunk=65536)
        assert refused.value.record == 3001


def test_two_hundred_levels_are_accepted():
    body = b'{"a":' * 200 + b"1" + b"}" * 200
    assert decode(body) == {"default/": [body]}


def test_a_batch_may_have_1024_prefixes():
    lines = [b'{"__destination.prefix":"%d/"}' % n for n in range(1025)]
    assert len(decode(b"\n".join(lines[:-1]), NDJSON)) == 1024
    with pytest.raises(TooLargeError, match="1024 prefixes"):
        decode(b"\n".join(lines), NDJSON)


def test_bad_lines_are_left_out_up_to_the_limit():
    rejects = Rejects(2)
    assert decode(b'{\n{"a":1}\n7\n', NDJSON, rejects) == {"default/": [b'{"a":1}']}
    assert [error.record for error in rejects.errors] == [1, 3]


@pytest.mark.parametrize("charset", ["utf-16", "windows-1252"])
def test_a_named_charset_is_converted(charset):
    found = decode('{"a":"é€"}'.encode(charset), f"{NDJSON}; charset={charset}", chunk=3)
    assert found == {"default/": ['{"a":"é€"}'.encode()]}


@pytest.mark.parametrize("key", [rb"__sou\u0072ce", rb"__so\u0075rce"])
def test_an_escaped_own_key_is_cut_and_a_key_that_resembles_it_is_kept(key):
    body = b'{"%b":1}\n{"my__source":"x"}\n' % key
    assert decode(body, NDJSON) == {"default/": [b"{}", b'{"my__source":"x"}']}


def test_a_trailing_comma_is_refused_where_an_array_is_cut():
    body = b'[{"a":"%b"},%b]' % (b"x" * (BLOCK_BYTES * 3 // 4), b" " * BLOCK_BYTES)
    with pytest.raises(MalformedError, match="trailing comma"):
        decode(body)


@pytest.mark.parametrize("shape", [b"%b\n", b"[%b]"], ids=["lines", "array"])
def test_a_body_of_many_blocks_is_one_batch(shape):
    rows = [
        b'{"n":%d,"p":"%b","__destination.prefix":"%d/"}' % (n, b"x" * 1000, n % 2)
        for n in range(3000)
    ]
    separator = b"," if shape.startswith(b"[") else b"\n"
    groups = decode_body([shape % separator.join(rows)], JSON, keep_originals=True)
    assert list(groups["1/"].numbers) == list(range(2, 3001, 2))
    assert [row for sent, _ in groups["1/"].originals(Rejects()) for row in sent] == rows[1::2]

    rows = [b'{"p":"%b","__destination.prefix":"%d/"}' % (b"x" * 3000, n) for n in range(1025)]
    with pytest.raises(TooLargeError, match=r"^record 1025: .* 1024 prefixes"):
        decode_body([shape % separator.join(rows)], JSON)


def test_a_line_of_a_body_may_be_longer_than_a_line_of_a_file():
    long = b'{"a":"%b"}' % (b"x" * 17 * BLOCK_BYTES)
    assert decode(long + b"\r\n{}", NDJSON, chunk=2**18) == {"default/": [long, b"{}"]}
