"""The template language, and that no value can break out of a name, a line or a control file."""

import json
import posixpath
from datetime import datetime
from xml.etree import ElementTree
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.templates import EXAMPLES, Template
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World

TIME = datetime(2027, 1, 4, 0, 5, 9, tzinfo=ZoneInfo("Asia/Tokyo"))
VALUES = {"name": "{stem}%Y", "records": 42}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%Y%m%d_%H%M%S %-d %b %j %z", "20270104_000509 4 Jan 004 +0900"),
        ("{epoch} %s", "1798988709 1798988709"),
        ("{records:06} {records:>4} {records:,}", "000042   42 42"),
        ("{name} {name:.3} {name:_<9}", "{stem}%Y {st {stem}%Y_"),
        ("{{name}} %%Y {{{records}}} }", "{name} %Y {42} }"),
    ],
)
def test_rendering(text, expected):
    assert Template(text).render(TIME, VALUES) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a":{"b":1}} {x} { 100% %20 {', '{"a":{"b":1}} {x} { 100% %20 {'),
        ("{records} %Y {{name}} %%", "42 2027 {name} %"),
    ],
)
def test_settings_of_the_first_release_keep_what_is_not_a_field(text, expected):
    assert Template(text, lenient=True).render(TIME, VALUES) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("100%", "write %% for a %"),
        ("%n", "no time code"),
        ('{"a": 1}', "write {{ for a {"),
        ("{name.__class__}", "starts no field"),
        ("{name!r}", "starts no field"),
        ("{nmae}", "is not a field"),
        ("{bytes}", "cannot be known here"),
        ("{name:04d}", "not a format spec"),
        ("{records:c}", "not a format spec"),
        ("{records:99999999999}", "not a format spec"),
    ],
)
def test_a_wrong_template_is_refused(text, words):
    with pytest.raises(ValueError, match=words.replace("{", r"\{")):
        Template(text).check(EXAMPLES.keys() - {"bytes"})


_PIECES = [*"a./\\\n\r\"'<&,;% \0\x85\u2028é", "..", "{name}", "{random}", "%Y", "%2F", "{"]
_TEXT = st.lists(st.sampled_from(_PIECES), min_size=1, max_size=4).map("".join)
_READERS = {
    '{{"file": "{name}", "n": {bytes}}}': lambda text: json.loads(text)["file"],
    "<file>{name}</file>": lambda text: ElementTree.fromstring(text).text,
    "{name};{bytes}\n": lambda text: [name for name, _ in map(_cells, text.splitlines())].pop(),
}


def _cells(line):
    return line.split(";")


@on_virtual_time
async def put(name, record_type, text):
    control = {"name": "{stem}_done.ctl", "text": text}
    names = {"prefix": "in/{recordType}/", "fileName": "{stem}_x.dat", "controlFile": control}
    async with World(format="file", **names) as world:
        reply = await world.put(name, b"data", x_record_type=record_type)
    return reply, {path: file.data.decode() for path, file in world.server.files.items()}


@settings(max_examples=300)
@given(_TEXT, st.sampled_from(["a", "a", "a", ".", "..", "a/b", ""]), st.sampled_from([*_READERS]))
def test_a_clients_value_stays_text_or_is_refused(name, record_type, text):
    reply, files = put(name, record_type, text)

    if reply.status != 200:
        assert (reply.status, files) == (422, {})
        return
    stem = f"/inbox/in/a/{posixpath.splitext(name)[0]}_x"
    assert files.keys() == {f"{stem}.dat", f"{stem}_done.ctl"}
    assert posixpath.normpath(stem) == stem
    assert _READERS[text](files[f"{stem}_done.ctl"]) == posixpath.basename(f"{stem}.dat")
