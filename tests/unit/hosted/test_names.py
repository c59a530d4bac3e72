"""Properties of the hosted server's paths, and of its record of what was written."""

import posixpath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.remote.hosted import names
from app.remote.hosted.ranges import WrittenRanges
from app.remote.hosted.store import NameTree

PARTS = ["..", ".", "", "up", "acme", "acme2", "~", "...", "..\\", "\\", "\0", "%2e%2e", "\udcff"]
PATHS = st.one_of(st.lists(st.sampled_from(PARTS)).map("/".join), st.binary().map(names.decode))
HOMES = st.sampled_from(["/", "/up", "/up/acme"])


@given(HOMES, PATHS)
def test_a_path_is_refused_or_names_what_posix_would_find_below_home(home, path):
    plain = f".{path[1:]}" if path.split("/")[0] == "~" else path
    expected = posixpath.normpath("/" + posixpath.join(home, plain).lstrip("/"))
    if posixpath.commonpath([home, expected]) != home:
        with pytest.raises(PermissionError):
            names.name_in(home, path)
        return
    name = names.name_in(home, path)
    assert posixpath.normpath(posixpath.join(home, name)) == expected
    assert not name or {"", ".", ".."}.isdisjoint(name.split("/"))
    assert names.name_in(home, names.absolute(home, path)) == name


@given(st.binary())
def test_any_bytes_survive_as_a_name(path):
    assert names.encode(names.decode(path)) == path


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)))
def test_a_tree_has_exactly_the_folders_of_its_files(toggled):
    tree, fresh = NameTree(), NameTree()
    for name in toggled:
        tree.remove(name) if name in tree.files else tree.add(name, 1)
    for name in tree.files:
        fresh.add(name, 1)
    assert {"": {}} | tree.folders == {"": {}} | fresh.folders


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8) | st.none())), st.integers(0, 40))
def test_the_gaps_are_the_bytes_that_were_not_written(steps, size):
    ranges, written = WrittenRanges(), set()
    for start, length in steps:
        if length is None:
            ranges.cut(start)
            written &= set(range(start))
        else:
            ranges.add(start, start + length)
            written |= set(range(start, start + length))
    assert [n for gap in ranges.gaps(size) for n in range(*gap)] == sorted({*range(size)} - written)
    assert ranges.prefix == min({*range(50)} - written)
