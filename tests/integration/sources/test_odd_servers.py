"""Wrong answers to reads, listings that say too little, and uploads that never finished."""

import asyncssh
import pytest

from app.sources.discovery import is_temporary
from app.state.history import ActiveRun
from tests.integration.sources.rig import Rig, numbered, polls
from tests.support.ftp_servers import Pyftpdlib
from tests.support.mock_sftp import session
from tests.support.receiver import Receiver

LARGE = numbered(6000, pad="x" * 1000)
TRUNCATED = "226-Options: -a -l\r\n226 Output truncated to 3 matches"


@pytest.fixture
def rig_on(running, tmp_path):
    return lambda server: Rig(server, running(Receiver()), tmp_path)


def spoil_one_read(monkeypatch, change, where):
    read, done = session._Files.read, []

    async def spoiled(self, file, offset, size):
        data = await read(self, file, offset, size)
        if done or not where(offset):
            return data
        done.append(offset)
        return change(data)

    monkeypatch.setattr(session._Files, "read", spoiled)


@pytest.mark.parametrize("records", [LARGE[:1000], LARGE], ids=["fetched whole", "streamed"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda data: data + data[-2000:], "when asked for"), (lambda _: b"", "but sends")],
    ids=["too long", "empty"],
)
async def test_a_wrong_answer_to_a_read_leaves_the_file_for_the_next_run(
    mock_sftp, rig_on, monkeypatch, records, change, cause
):
    rig = rig_on(mock_sftp)
    rig.put("a", records)
    spoil_one_read(monkeypatch, change, lambda offset: 500_000 < offset < 600_000)
    run = await rig.pull(afterRead="delete")
    assert (run.state, rig.left) == ("failed", ["a"])
    assert cause in run.errors["a"]
    await rig.pull(afterRead="delete")
    assert (rig.left, rig.records == records) == ([], True)


async def test_an_empty_answer_is_not_taken_for_a_replaced_file(mock_sftp, rig_on, monkeypatch):
    rig = rig_on(mock_sftp)
    rig.put("a", numbered(2))
    spoil_one_read(monkeypatch, lambda _: b"", lambda _: rig.records)
    for _ in range(2):
        await rig.pull(afterRead="delete")
    assert (rig.records, rig.left) == (numbered(2), [])


@pytest.mark.parametrize("mode", [0o644, None])
async def test_files_and_folders_are_told_apart_when_modes_have_no_type(
    mock_sftp, rig_on, monkeypatch, mode
):
    def without_type(status):
        return asyncssh.SFTPAttrs(size=status.st_size, permissions=mode, atime=1, mtime=1)

    monkeypatch.setattr(asyncssh.SFTPAttrs, "from_local", without_type)
    rig = rig_on(mock_sftp)
    rig.put("in/a", numbered(1))
    rig.put("in/sub/sub", numbered(1, 1))
    rig.put("kept/c", numbered(1, 2))
    rig.put("named", numbered(1, 3))
    (rig.folder / "in/to-kept").symlink_to("../kept")
    run = await rig.pull(paths=[f"{rig.remote}/in", f"{rig.remote}/named"], afterRead="delete")
    assert (run.state, rig.records, rig.left) == ("succeeded", numbered(4), ["kept/c"])


@pytest.mark.parametrize("without", [[], ["MLST", "MLSD"]], ids=["MLSD", "NLST"])
async def test_a_truncated_listing_fails_the_run_and_forgets_no_file(running, rig_on, without):
    rig = rig_on(running(Pyftpdlib(without=without, listing_reply=TRUNCATED, most_listed=3)))
    rig.put("z", numbered(1))
    await rig.pull()
    clients = [rig.put(name, numbered(1, n)) for n, name in enumerate("abcd", 1)]
    run = await rig.pull()
    assert (run.state, rig.records) == ("failed", numbered(4))
    assert "cut the listing off after 3 names" in run.errors[rig.folder.name]
    for path in clients[:2]:
        path.unlink()
    assert ((await rig.pull()).state, rig.records) == ("succeeded", numbered(5))


async def test_a_load_by_glob_waits_for_a_whole_listing(running, rig_on, monkeypatch):
    monkeypatch.setenv("API_KEY", "the-key")
    rig = rig_on(running(Pyftpdlib(listing_reply=TRUNCATED, most_listed=3)))
    other, *_ = [rig.put(f"in/{name}", numbered(1, n)) for n, name in enumerate("abcd", -1)]
    rig.put(
        "ctl/a.ctl", "uploadFilename=[b-d]\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t"
    )
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    settings = {"paths": [f"{rig.remote}/in"], "controlFiles": loads}
    assert ((await rig.pull(**settings)).state, rig.records) == ("failed", [])
    other.unlink()
    assert ((await rig.pull(**settings)).state, rig.records) == ("succeeded", numbered(3))


async def test_a_path_in_a_reply_does_not_make_a_listing_truncated(running, rig_on):
    reply = '226 Successfully transferred "/Output truncated to 3 matches"'
    rig = rig_on(running(Pyftpdlib(listing_reply=reply)))
    rig.put("a", numbered(1))
    assert ((await rig.pull()).state, rig.records) == ("succeeded", numbered(1))


async def test_unfinished_uploads_are_neither_read_nor_removed(rig):
    names = ["b.csv.4f9a1c2e.partial", "b.csv.filepart", "b.csv.PART", "b.csv.tmp", ".b.csv.Xy3zQ1"]
    names += ["b.csv.crdownload", ".in.b.csv", ".in.b.csv.", ".pureftpd-upload.5f3e.15.2a.9c"]
    names += ["b.csv-0b5c7a52-1f0e-4c57-9d0a-3a1f6e2b8c44", ".~tmp~/b.csv", "_temporary/0/b.csv"]
    for name in names:
        rig.put(name, "n\ncut o")
    rig.put("a.csv", "n\n1\n")
    run = await rig.pull(format="csv", afterRead="delete")
    assert (run.state, rig.records, rig.left) == ("succeeded", [{"n": "1"}], sorted(names))
    assert any("b.csv.tmp was skipped" in warning for warning in run.warnings)


async def test_a_service_reports_a_skipped_name_once_it_is_old(rig, monkeypatch):
    warnings = []
    monkeypatch.setattr(ActiveRun, "warn", lambda _, warning: warnings.append(warning))
    rig.put("old.tmp", numbered(1))
    rig.put("uploading.tmp", numbered(1), modified=None)
    async with rig.serving() as source:
        await polls(source)
    assert [warning.split()[0] for warning in warnings] == [f"{rig.remote}/old.tmp"]


async def test_a_file_that_was_read_is_not_forgotten_while_its_name_is_skipped(rig):
    rig.put("a.tmp", numbered(1))
    for pattern in ("*.tmp", "*", "*.tmp"):
        await rig.pull(paths=[f"{rig.remote}/{pattern}"])
    assert rig.records == numbered(1)


@pytest.mark.parametrize(
    ("name", "pattern", "skipped"),
    [
        (".hidden.ndjson", "in", False),
        (".orders.202701", "in", False),
        ("partial.csv", "in", False),
        ("stream-1-0b5c7a52-1f0e-4c57-9d0a-3a1f6e2b8c44", "in", False),
        ("a.tmp", "in/*.tmp", False),
        ("a.partial", "in/a.partial", False),
        (".a.csv.1-2-000000003.tmp", "in/*.tmp", True),
    ],
)
def test_ordinary_names_and_those_that_a_glob_asks_for_are_read(name, pattern, skipped):
    assert is_temporary(name, pattern) is skipped
