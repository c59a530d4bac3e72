"""A pytest plugin that defines the quick tier and reports skipped tests.

`make test-quick` runs every test that is not marked `slow`. Such a test may start no program
but Python. It fails if it tries to, in `make test` too.
"""

import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
SLOW_FOLDERS = (TESTS / "deploy", TESTS / "integration/faults")
OUTSIDE_PROGRAMS = re.compile("openssh|proftpd|dropbear|rclone|vsftpd|gpg", re.IGNORECASE)

_MAX_NAMED_PROGRAMS = 3
_in_quick_test = False


def forbid_in_quick_tier(program):
    """Fails the running test unless it is marked `slow`."""
    if _in_quick_test:
        pytest.fail(f"only a test marked `slow` may use an outside program: {program}")


def _check_started_program(event, args):
    if event in ("subprocess.Popen", "os.posix_spawn", "os.system"):
        program = os.fsdecode(args[0])
        if program != sys.executable:
            forbid_in_quick_tier(program)


def pytest_configure():
    sys.addaudithook(_check_started_program)


def pytest_itemcollected(item):
    """Marks the tests in `SLOW_FOLDERS`, and those with a fixture or parameter like `openssh`."""
    names = " ".join([*item.fixturenames, item.name.partition("[")[2]])
    if OUTSIDE_PROGRAMS.search(names) or any(map(item.path.is_relative_to, SLOW_FOLDERS)):
        item.add_marker("slow")


def _guarded(item):
    global _in_quick_test  # noqa: PLW0603 - an audit hook has no other way to learn of the test
    _in_quick_test = item.get_closest_marker("slow") is None
    try:
        return (yield)
    finally:
        _in_quick_test = False


# Teardown is not guarded: a module's last test also stops the programs of its slow tests.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _guarded(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _guarded(item))


def _fail_if_skipped(report):
    """With SFTPOST_NO_SKIPS=1, a missing program cannot silently switch tests off."""
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("SFTPOST_NO_SKIPS") == "1":
        report.outcome = "failed"
        report.longrepr = f"SFTPOST_NO_SKIPS=1 allows no skips. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def pytest_terminal_summary(terminalreporter):
    """Sums up all skips in one line. Their reasons read "needs PROGRAM: how to get it"."""
    reasons = [report.longrepr[-1] for report in terminalreporter.stats.get("skipped", [])]
    if not reasons:
        return
    counts = Counter(re.sub(r"^Skipped: (needs )?|: .*", "", r, flags=re.DOTALL) for r in reasons)
    missing = ", ".join(name for name, _ in counts.most_common(_MAX_NAMED_PROGRAMS))
    if len(counts) > _MAX_NAMED_PROGRAMS:
        missing += f" and {len(counts) - _MAX_NAMED_PROGRAMS} other programs"
    terminalreporter.write_line(
        f"Skipped {len(reasons)} tests that need {missing} (ARGS=-rs lists them). "
        "On Debian, .ci/debian-packages and .ci/chart-tools install the programs.",
        yellow=True,
    )
