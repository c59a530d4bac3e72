"""Sources read what the gzip, zstd and lz4 programs write."""

import subprocess

import pytest

from tests.support.programs import require
from tests.support.source_files import read

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("program", "ending"), [("gzip", "GZ"), ("zstd", "zst"), ("lz4", "lz4")])
def test_joined_members_from_the_usual_programs(program, ending):
    def compressed(data):
        command = [require(program, program), "-c"]
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout

    data = compressed(b"a,b\n1,") + compressed(b"2\n3,4\n")
    assert read("csv", data, 7, f"x.{ending}") == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
