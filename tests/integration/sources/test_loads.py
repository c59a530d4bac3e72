"""Loads that control files trigger."""

import gzip
import json
import sqlite3
import threading
from contextlib import closing

import pytest

from app.config.root import parse
from app.errors import ConfigError
from tests.integration.sources.rig import polls, until
from tests.support.files import read_bytes, visible_files
from tests.support.programs import wait_until
from tests.support.receiver import Response
from tests.support.tables import read_parquet

KEY = "k3y-0f-the-partner"
COLUMNS = [
    {"name": "id", "type": "int64", "required": True},
    {"name": "city", "type": "string", "maxLength": 8},
]
GOOD = "id,city\n1,Graz\n"
FLAWED = "id,city\n1,Graz\n2,Linz,more\nthree,Wien\n,Wels\n5,Klagenfurt\n6,\n"


@pytest.fixture(autouse=True)
def _api_key(monkeypatch):
    monkeypatch.setenv("API_KEY", KEY)


def loading(rig, table=None, **more):
    tables = {"sample_stg__v": {"columns": COLUMNS, **(table or {})}}
    loads = {"directory": f"{rig.remote}/ctlfile", "apiKey": "API_KEY", "tables": tables, **more}
    return {"format": "csv", "controlFiles": loads}


def control(rig, name, data, **fields):
    usual = {"userAPIKey": KEY, "runTaskJob": "job", "targetTableName": "sample_stg__v"}
    lines = {"uploadFilename": data} | usual | fields
    text = "".join(f"{key}={value}\n" for key, value in lines.items() if value is not None)
    return rig.put(f"ctlfile/{name}.ctl", text)


def ids(rig):
    return [record["id"] for record in rig.records]


def test_one_sftpost_delivers_and_another_loads_into_parquet(rig, openssh, start_service):
    rows = [{"id": n, "city": city} for n, city in enumerate(["Graz", 'a,"b"', "é\nè", "", None])]
    lines = {"uploadFilename": "{name}", "userAPIKey": {"credential": "API_KEY"}}
    lines |= {"runTaskJob": "jb_ftp_intelligentload__v", "targetTableName": "{recordType}"}
    sending = {"format": "csv", "filePerBatch": True, "prefix": "", "directory": rig.remote}
    sending |= {"csv": {"quote": "all"}, "controlFile": {"directory": "ctlfile", "lines": lines}}
    kinds = ("none", "gzip", "zip")
    sender = start_service(
        {"destinations": [rig.server.settings(id=k, compression=k, **sending) for k in kinds]}
    )
    for kind in kinds:
        sender.post(rows, kind, headers={"X-Record-Type": "sample_stg__v"}).raise_for_status()
    rig.destination = openssh.settings(id="out", format="parquet")
    result = rig.command("pull", "in", **loading(rig), minimumAgeSecs=30)
    assert result.returncode == 0, result.stderr
    files = visible_files(openssh.directory)
    assert [row for file in files for row in read_parquet(read_bytes(file))] == rows * 3


async def test_a_control_file_as_people_write_it(any_rig):
    rig = any_rig
    rig.put("sample_1.csv", GOOD, modified=None)
    rig.put("sample_2.csv", "id,city\n2,Linz\n", modified=None)
    rig.put("other.csv", GOOD)
    lines = [
        "\ufeffuploadFilename = sample_*.csv",
        "# the key = a secret",
        f"userAPIKey ={KEY} ",
        "",
    ]
    lines += [
        "userName= ann",
        "runTaskJob=jb",
        "targetTableName=Sample_STG__v",
        "maxErrorCount=1000",
    ]
    rig.put("ctlfile/first.CTL", "\r\n".join(lines))
    run = await rig.pull(**loading(rig), minimumAgeSecs=3600)
    [load] = run.loads
    assert (run.state, load.state, load.records) == ("succeeded", "loaded", 2)
    assert (load.user_name, load.run_task_job, ids(rig)) == ("ann", "jb", [1, 2])
    assert set(rig.receiver.header("X-Record-Type")) == {"sample_stg__v"}


async def test_data_waits_for_its_control_file_and_is_loaded_once(rig):
    rig.put("sample_1.csv", GOOD)
    async with rig.serving(**loading(rig)) as source:
        await polls(source)
        assert (rig.records, source.history.runs(1)) == ([], [])
        control(rig, "1", "sample_*.csv")
        await until(lambda: rig.records)
        rig.put("sample_2.csv.gz", gzip.compress(b"id\n2\n"))
        control(rig, "2", "sample_*")
        control(rig, "3", "sample_2.csv")
        await polls(source)
    assert ((await rig.pull(**loading(rig))).loads, ids(rig)) == ([], [1, 2])


async def test_having_nothing_to_load_is_no_failure_but_a_missing_path_is(rig):
    assert (await rig.pull(**loading(rig))).state == "succeeded"
    assert "does not exist" in (await rig.pull(**loading(rig), paths=["/no/such/folder"])).error


def test_each_bad_control_file_fails_alone_with_its_cause(rig):
    for name in ("in/a.csv", "in/b.csv", "secret.csv"):
        rig.put(name, GOOD)
    (rig.folder / "in/link.csv").symlink_to("../secret.csv")
    causes = {
        "userAPIKey is wrong": {"userAPIKey": "guessed-" + KEY[::-1]},
        "nope is not one of the tables": {"targetTableName": "nope"},
        "lacks runTaskJob": {"runTaskJob": None},
        "lacks userAPIKey": {"userAPIKey": ""},
        "x*.csv matches no file": {"uploadFilename": "x*.csv"},
        "../secret.csv reaches outside": {"uploadFilename": "../secret.csv"},
        f"{rig.remote}/secret.csv reaches outside": {"uploadFilename": f"{rig.remote}/secret.csv"},
        "through a link": {"uploadFilename": "link.csv"},
        "[key] matches no file": {"uploadFilename": KEY, "userName": KEY},
        "maxErrorCount must be a whole number": {"maxErrorCount": KEY},
        "line 4 of the control file is not name=value": {"runTaskJob": f"job\n{KEY}"},
        "gives userAPIKey twice": {"userapikey": "another"},
    }
    for n, fields in enumerate(causes.values()):
        control(rig, f"{n:02}", "a.csv", **fields)
    control(rig, "99", "b.csv")
    result = rig.command("pull", "in", **loading(rig), paths=[f"{rig.remote}/in"])
    assert (result.returncode, ids(rig)) == (1, [1])
    for n, (line, cause) in enumerate(zip(result.stderr.splitlines(), causes, strict=True)):
        assert f"{n:02}.ctl" in line
        assert cause in line
    stored = b"".join(map(read_bytes, visible_files(rig.scratch / "state"))).decode("latin-1")
    for text in (stored, result.stdout, result.stderr):
        assert KEY not in text
        assert KEY[::-1] not in text


@pytest.mark.parametrize(("table", "own"), [(None, None), (0, 4), (4, None)])
async def test_up_to_the_limit_good_rows_land_and_bad_ones_are_listed(rig, table, own):
    rig.put("a.csv", FLAWED)
    control(rig, "a", "a.csv", maxErrorCount=own)
    run = await rig.pull(**loading(rig, {} if table is None else {"maxErrorCount": table}))
    assert rig.records == [{"id": 1, "city": "Graz"}, {"id": 6, "city": None}]
    assert (run.state, run.loads[0].records, run.loads[0].rejected) == ("succeeded", 2, 4)
    assert {row.file for row in run.rejected} == {f"{rig.remote}/a.csv"}
    causes = {3: "3 cells", 4: "whole number", 5: "required", 6: "maxLength"}
    assert [row.line for row in run.rejected] == list(causes)
    assert all(causes[row.line] in row.cause for row in run.rejected), run.rejected


async def test_above_the_limit_nothing_of_any_file_lands(rig):
    rig.put("a.csv", GOOD + "x,y\n")
    rig.put("b.csv", "id,city\n" + "1,Salzburg\n" * 100_000 + FLAWED.partition("\n")[2])
    control(rig, "a", "*.csv", maxErrorCount=4)
    run = await rig.pull(**loading(rig))
    assert (run.state, rig.records, len(run.rejected)) == ("failed", [], 5)
    assert "b.csv: line 100006" in run.loads[0].error


async def test_a_row_that_the_destination_would_refuse_is_found_before_any_is_sent(rig):
    rig.put("a.csv", GOOD)
    rig.put("b.csv", "id,city\n2,\n")
    rig.destination["columns"] = [COLUMNS[0], {"name": "city", "required": True}]
    control(rig, "a", "*.csv", maxErrorCount=0)
    run = await rig.pull(**loading(rig))
    assert (run.loads[0].state, rig.records, run.rejected[0].line) == ("failed", [], 2)


async def test_a_load_that_the_receiver_refuses_fails(rig):
    rig.put("a.csv", GOOD)
    control(rig, "a", "a.csv")
    rig.receiver.script = [Response(422)]
    run = await rig.pull(**loading(rig, deleteAfterDays=0))
    assert (run.loads[0].state, rig.left) == ("failed", ["a.csv", "ctlfile/a.ctl"])


async def test_columns_may_be_added_and_optional_ones_removed(rig):
    rig.put("a.csv", "id,city,zip\n1,Graz,08010\n")
    rig.put("b.csv", "id\n2\n")
    control(rig, "a", "*.csv", maxErrorCount=0)
    await rig.pull(**loading(rig, {"extraFields": "append"}))
    assert rig.records == [{"id": 1, "city": "Graz", "zip": "08010"}, {"id": 2, "city": None}]


@pytest.mark.slow
def test_a_crash_is_finished_after_a_restart_and_the_load_is_not_repeated(rig, start_service):
    count, go_on = 100_000, threading.Event()
    rig.put("a.csv", "id,city\n" + "".join(f"{n},Salzburg\n" for n in range(count)))
    control(rig, "a", "a.csv")
    rig.receiver.script = [Response()] * 3  # the first block
    rig.receiver.usual = lambda _: go_on.wait(60) and Response()
    config = rig.config(**loading(rig))
    service = start_service(config)

    def loads(member="state"):
        runs = service.client.get("/v1/sources/in/runs").json()["runs"]
        return [load[member] for run in runs for load in run["loads"]]

    wait_until(lambda: len(rig.receiver.posts) == 4)
    assert loads() == ["running"]
    with closing(sqlite3.connect(rig.scratch / "state/sources.sqlite")) as state:
        # The history is committed a moment later than it is shown.
        query = "SELECT body FROM entries WHERE kind = 'load'"
        wait_until(lambda: any(json.loads(body)["records"] for (body,) in state.execute(query)))
    service.kill()
    go_on.set()
    service.start()
    wait_until(lambda: loads() == ["loaded", "interrupted"])
    assert set(ids(rig)) == set(range(count))
    assert sum(loads("records")) == count
    assert KEY not in service.logs + service.client.get("/v1/sources/in/runs").text

    posts = len(rig.receiver.posts)
    service.terminate()
    assert rig.command("pull", "in", **loading(rig)).returncode == 0
    assert len(rig.receiver.posts) == posts


async def test_only_loaded_files_expire_and_their_history_stays(rig):
    for name in ("loaded", "failed", "unnamed"):
        rig.put(f"{name}.csv", GOOD)
    control(rig, "loaded", "loaded.csv")
    control(rig, "failed", "failed.csv", userAPIKey="wrong")
    everything = rig.left
    await rig.pull(**loading(rig, deleteAfterDays=1))
    assert rig.left == everything  # their age counts from the load
    async with rig.serving(**loading(rig, deleteAfterDays=0)) as source:
        await until(lambda: rig.left == ["ctlfile/failed.ctl", "failed.csv", "unnamed.csv"])
        history = source.history
        [load] = history.details(history.runs(10)[-1], 10).loads[1:]
    assert (load.state, load.files, ids(rig)) == ("loaded", [f"{rig.remote}/loaded.csv"], [1])


@pytest.mark.parametrize(
    ("tables", "complaint"),
    [
        ({"select": {}}, "'select'"),
        ({"t": {"columns": [{"name": "first name"}]}}, "'first name'"),
        ({"t": {"columns": [{"name": "a", "type": "money"}]}}, "must be string"),
        ({"t": {"destination": "nowhere"}}, "nowhere is not one of"),
    ],
)
def test_tables_are_checked_at_the_start(rig, tables, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(rig.config(**loading(rig, tables=tables)))


@pytest.mark.parametrize(
    ("name", "loaded"), [("sales*", [1]), ("*/x.csv", [2]), ("**/*.csv", [1, 2])]
)
async def test_a_glob_names_files_and_not_folders(rig, name, loaded):
    rig.put("sales_1.csv", GOOD)
    rig.put("sales_old/x.csv", "id,city\n2,Linz\n")
    control(rig, "a", name)
    await rig.pull(**loading(rig))
    assert ids(rig) == loaded


@pytest.mark.parametrize("data", ["city\nGraz\nLinz\n", "id,city,more\n1,Graz,x\n2,Linz,y\n"])
async def test_a_load_without_a_good_row_fails_and_keeps_its_file(rig, data):
    rig.put("a.csv", data)
    control(rig, "a", "a.csv")
    run = await rig.pull(**loading(rig), afterRead="delete")
    [load] = run.loads
    assert (run.state, load.rejected, [row.line for row in run.rejected]) == ("failed", 2, [2, 3])
    assert load.error.startswith("every row is bad")
    assert rig.left == ["a.csv", "ctlfile/a.ctl"]


async def test_a_control_file_in_the_wrong_folder_gets_a_warning(rig):
    rig.put("a.csv", GOOD)
    rig.put("a.ctl", "uploadFilename=a.csv")
    run = await rig.pull(**loading(rig))
    assert f"{rig.remote}/a.ctl starts no load, as it is not in controlFiles.directory" in (
        run.warnings
    )
