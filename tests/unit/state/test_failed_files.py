"""Which failed files a change of settings or an upgrade retries."""

from contextlib import closing

import pytest

from app.state.file_state import FileState, FileStateStore, SettingsDigest
from app.state.sqlite import StateDatabase

BEFORE = SettingsDigest("parsing", "checks", "1")
NEW_SETTINGS = BEFORE._replace(checks="others")
UPGRADED = BEFORE._replace(release="2")
BEGUN = FileState(10, 1.0, "partial", fingerprint=b"sample")
FAILURES = {
    "refused": BEGUN.as_failed(2.0),
    "unconfirmed": BEGUN.as_unconfirmed(),
    "tailed by 0.1": FileState(10, 1.0, "failed", fingerprint=b"sample"),
    "watched by 0.1": FileState(10, 1.0, "failed"),
}


@pytest.mark.parametrize("tailed", [False, True])
@pytest.mark.parametrize(
    ("digest", "retried"),
    [
        (BEFORE, set()),
        (UPGRADED, {"refused"}),
        (NEW_SETTINGS, {"refused", "tailed by 0.1", "watched by 0.1"}),
    ],
)
async def test_only_failures_that_are_safe_to_repeat_are_retried(tmp_path, tailed, digest, retried):
    with closing(StateDatabase(tmp_path)) as database:
        states = FileStateStore(database, "in", BEFORE, lambda _: tailed)
        states.register_source()
        for path, state in FAILURES.items():
            states.save(path, state)
    with closing(StateDatabase(tmp_path)) as database:
        states = FileStateStore(database, "in", digest, lambda _: tailed)
        assert {path for path, state in states.items() if state.status == "partial"} == retried
