"""The quick tier's guard, and the report of skipped tests."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import CHECKOUT, require

NEEDS_MISSING_PROGRAMS = """
import pytest
from tests.support.programs import require

@pytest.mark.slow
@pytest.mark.parametrize("program", ["absent-a"] * 5 + ["absent-b"])
def test_it(program):
    require(program, "its-package")
"""


def test_a_quick_test_cannot_start_an_outside_program():
    with pytest.raises(pytest.fail.Exception, match="marked `slow`"):
        subprocess.run(["sh", "-c", ":"], check=True)


def test_a_quick_test_fails_instead_of_skipping_for_a_missing_program():
    with pytest.raises(pytest.fail.Exception, match="marked `slow`"):
        require("absent", "its-package")


def run_pytest(folder, no_skips):
    (folder / "test_it.py").write_text(NEEDS_MISSING_PROGRAMS)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-c", CHECKOUT / "pyproject.toml", folder],
        env=os.environ | {"SFTPOST_NO_SKIPS": no_skips},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.slow
def test_one_line_names_what_was_skipped_and_how_to_get_it(tmp_path):
    result = run_pytest(tmp_path, no_skips="")
    (line,) = [line for line in result.stdout.splitlines() if "absent" in line]
    assert line.startswith("Skipped 6 tests that need absent-a, absent-b ")
    assert ".ci/debian-packages" in line
    assert result.returncode == 0


@pytest.mark.slow
def test_ci_turns_a_skip_into_a_failure(tmp_path):
    result = run_pytest(tmp_path, no_skips="1")
    assert result.returncode == 1
    assert "6 failed" in result.stdout
