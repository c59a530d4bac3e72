"""Queued data that cannot land, and what an admin can do about it."""

import asyncio
import json
import random

import asyncssh
import pyarrow as pa
import pytest

from app.journal.queue.reading import PAGE_ITEMS
from tests.integration.queue.test_files import arrow_body
from tests.support.journals import UNUSED_DESTINATION, eventually
from tests.support.queues import YEARLY, numbered, pass_scheduled_time, until_nothing_is_stored
from tests.support.service import ndjson

DAILY = {"fileName": "all.ndjson"}


async def cancel(replica, response):
    return await replica.client.delete(response.headers["Location"])


async def metric(replica, name):
    text = (await replica.client.get("/metrics")).text
    return float(text.split(f'sftpost_queue_{name}{{destination="partner"}} ')[1].split()[0])


async def test_a_cancelled_delivery_is_in_no_file(queued, journal_settings, landed):
    replica = await queued(journal_settings, **DAILY)
    first, second, third = [await replica.post([{"n": n}], f"k{n}") for n in range(3)]
    for _ in range(2):
        assert (await cancel(replica, second)).json()["state"] == "cancelled"
    repeat = await replica.post([{"n": 1}], "k1")
    assert (repeat.status_code, repeat.json()["cause"]) == (409, "cancelled")
    await replica.deliver_queue()
    assert landed() == {"all.ndjson": ndjson([{"n": 0}, {"n": 2}])}
    for refused in (
        await cancel(replica, first),
        await replica.client.get(third.headers["Location"] + "/content"),
    ):
        assert (refused.status_code, refused.json()["cause"]) == (409, "not_queued")
    await until_nothing_is_stored(replica)


@pytest.mark.parametrize(
    ("step", "status", "records"), [("write", 200, [1]), ("rename", 409, [0, 1])]
)
async def test_a_cancel_wins_until_the_rename_is_announced(
    queued, journal_settings, mock_sftp, landed, step, status, records
):
    replica, held = await queued(journal_settings, fileName="{seq}"), mock_sftp.hold(step)
    responses = [await replica.post([{"n": n}]) for n in range(2)]
    await replica.flush()
    await eventually(lambda: held.calls)
    assert (await cancel(replica, responses[0])).status_code == status
    held.release()
    await replica.queue_when(deliveries=0)
    assert landed() == {"1": ndjson({"n": n} for n in records)}
    assert [path.name for path in mock_sftp.directory.iterdir()] == ["1"]


async def test_content_can_be_sent_again(queued):
    replica = await queued(format="parquet")

    async def content(*args, **options):
        response = await replica.post(*args, **options)
        found = await replica.client.get(response.headers["Location"] + "/content")
        assert found.headers["X-Content-Type-Options"] == "nosniff"
        return found.headers["Content-Type"], found.content

    assert await content(numbered(0, 2)) == ("application/x-ndjson", ndjson(numbered(0, 2)))
    assert await content(b"a\nb\n", content_type="text/plain") == ("text/plain", b"a\nb\n")
    assert json.loads((await content(b"a,b\n1.10,x\n", content_type="text/csv"))[1]) == {
        "a": "1.10",
        "b": "x",
    }
    routed = [
        {"__destination": {"prefix": "a/"}},
        {"__destination": {"prefix": "b/"}, "n": 1},
        {"n": 2},
    ]
    assert list(map(json.loads, (await content(routed))[1].splitlines())) == routed
    media_type, table = await content(**arrow_body(x=[float("inf"), 1.5]))
    assert media_type == "application/vnd.apache.arrow.stream"
    assert pa.ipc.open_stream(table).read_all().to_pydict() == {"x": [float("inf"), 1.5]}


async def test_only_an_admin_manages_a_queue(queued, monkeypatch):
    roles = {"app": {}, "viewer": {"viewer": True}, "admin": {"admin": True}}
    roles["elsewhere"] = {"admin": True, "destinations": []}
    for name in roles:
        monkeypatch.setenv(name.upper(), f"secret-of-{name}")
    tokens = [{"name": name, "token": name.upper(), **role} for name, role in roles.items()]
    replica = await queued(top={"tokens": tokens})
    url = (await replica.post([{"n": 1}], authorization="Bearer secret-of-app")).headers["Location"]
    calls = [("GET", f"{url}/content"), ("DELETE", url)]
    calls += [("POST", f"/v1/destinations/partner/{action}") for action in ("flush", "release")]
    wanted = {"app": [403] * 4, "viewer": [403] * 4, "elsewhere": [404, 404, 403, 403]}
    for name, statuses in (wanted | {"admin": [200, 200, 202, 202]}).items():
        replica.client.headers["Authorization"] = f"Bearer secret-of-{name}"
        assert [(await replica.client.request(*call)).status_code for call in calls] == statuses
        queues = (await replica.client.get("/v1/queues")).json()["queues"]
        assert len(queues) == (name != "elsewhere")


@pytest.mark.parametrize("cause", ["name_taken", "permission", "connection"])
async def test_only_an_admin_or_a_viewer_sees_the_name_of_another_tokens_failing_file(
    queued, mock_sftp, monkeypatch, cause
):
    roles = {"app": {}, "other": {}, "viewer": {"viewer": True}}
    for name in roles:
        monkeypatch.setenv(name.upper(), f"secret-of-{name}")
    tokens = [{"name": name, "token": name.upper(), **role} for name, role in roles.items()]
    if cause == "name_taken":
        (mock_sftp.directory / "private").mkdir()
        (mock_sftp.directory / "private/a").touch()
    elif cause == "permission":
        mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED, times=None)
    else:
        mock_sftp.drop("open", times=None)
    replica = await queued(top={"tokens": tokens}, format="file", queue={}, retryForSecs=0)
    for name, path in ("other", "private/a"), ("app", "b"):
        replica.client.headers["Authorization"] = f"Bearer secret-of-{name}"
        await replica.put(path, b"a")
        await replica.queue_when(cause=cause, detail=None)
        for url in "/v1/queues", "/v1/destinations":
            assert "private" not in (await replica.client.get(url)).text
    assert "private" not in json.dumps(await replica.deliveries())
    replica.client.headers["Authorization"] = "Bearer secret-of-viewer"
    assert "private" in (await replica.client.get("/v1/destinations")).text


async def test_a_destination_without_a_queue_has_no_flush(start_replica):
    replica = await start_replica({"destinations": [UNUSED_DESTINATION]})
    response = await replica.client.post("/v1/destinations/partner/flush")
    assert (response.status_code, response.json()["cause"], await replica.queue()) == (
        409,
        "no_queue",
        None,
    )


async def test_a_taken_name_waits_and_holds_up_no_other_file(
    queued, journal_settings, mock_sftp, landed
):
    (taken := mock_sftp.directory / "all.ndjson").write_bytes(b"theirs")
    replica = await queued(journal_settings, **DAILY, controlFile={"text": "{seq}"})
    first = await replica.post([{"n": 1}])
    await replica.post([{"n": 2}], x_destination_prefix="b/")
    await replica.flush()
    await replica.queue_when(cause="name_taken", stuckFiles=1, deliveries=1)
    delivery = await replica.delivery(first)
    assert (delivery["state"], delivery["cause"], taken.read_bytes()) == (
        "queued",
        "name_taken",
        b"theirs",
    )
    assert (await metric(replica, "stuck_files"), await metric(replica, "overdue_seconds") > 0) == (
        1,
        True,
    )
    taken.unlink()
    await replica.queue_when(deliveries=0, cause=None, stuckFiles=0)
    assert landed()["all.ndjson"] == ndjson([{"n": 1}])
    assert [data for path, data in landed().items() if not path.endswith(".ndjson")] == [b"1", b"2"]


async def test_records_whose_name_is_taken_join_the_next_run(queued, mock_sftp, landed):
    (taken := mock_sftp.directory / "all.ndjson").write_bytes(b"theirs")
    replica, due = await queued(**DAILY), set()
    first = await replica.post([{"n": 1}])
    await replica.flush()
    await replica.queue_when(cause="name_taken")
    second = await replica.post([{"n": 2}])
    await replica.flush()
    while len(due) != 1:
        due = {(await replica.delivery(each))["dueAt"] for each in (first, second)}
    taken.unlink()
    await replica.queue_when(deliveries=0)
    assert landed() == {"all.ndjson": ndjson(numbered(1, 3))}


async def test_records_replace_only_a_file_of_an_earlier_period(
    queued, journal_settings, mock_sftp, landed
):
    (mock_sftp.directory / "all.ndjson").write_bytes(b"last year's")
    replica = await queued(journal_settings, **DAILY, ifExists="replace")
    await replica.post([{"n": 1}])
    await replica.post([{"n": 2}], x_record_type="other")
    await replica.flush()
    await replica.queue_when(cause="name_taken", deliveries=1)
    await replica.post([{"n": 3}])
    await replica.flush()
    await replica.queue_when(stuckFiles=2)
    assert landed() == {"all.ndjson": ndjson([{"n": 1}])}


async def test_a_file_is_not_replaced_while_its_deliveries_are_being_marked(
    queued, journal_settings, landed
):
    replica = await queued(journal_settings, **DAILY, ifExists="replace")
    await asyncio.gather(*(replica.post([{"n": 1}]) for _ in range(PAGE_ITEMS)))
    await replica.post([{"n": 2}], x_record_type="other")
    await replica.post([{"n": 1}])
    await replica.flush()
    await replica.queue_when(cause="name_taken", deliveries=1)
    assert landed() == {"all.ndjson": ndjson([{"n": 1}] * (PAGE_ITEMS + 1))}


async def test_a_file_whose_rename_got_no_response_is_not_replaced(queued, mock_sftp, landed):
    replica = await queued(**DAILY, ifExists="replace")
    mock_sftp.drop("rename", when="after")
    await replica.post([{"n": 1}])
    await replica.post([{"n": 2}], x_record_type="other")
    await replica.flush()
    await replica.queue_when(cause="name_taken", deliveries=1)
    assert landed() == {"all.ndjson": ndjson([{"n": 1}])}


async def test_overdue_runs_do_not_replace_one_another(queued, mock_sftp, landed):
    mock_sftp.stop()
    replica = await queued(**DAILY, ifExists="replace")
    for n in range(3):
        await replica.post([{"n": n}])
        await pass_scheduled_time(replica)
    await replica.journal.transact(
        lambda transaction, _: transaction.connection.exec_driver_sql(
            "UPDATE sftpost_queue_runs SET period_end = time"
        )
    )
    mock_sftp.start()
    await replica.queue_when(cause="name_taken", deliveries=2)
    assert landed() == {"all.ndjson": ndjson([{"n": 0}])}
    (mock_sftp.directory / "all.ndjson").unlink()
    await replica.deliver_queue()
    assert landed() == {"all.ndjson": ndjson(numbered(1, 3))}


async def test_replicas_with_different_schedules_keep_the_earlier_time(queued):
    replicas = [
        await queued(),
        await queued(queue={"schedule": YEARLY["schedule"].replace("0 0", "0 5")}),
    ]
    for replica in reversed(replicas):
        await replica.flush()
    earlier = (await replicas[0].queue())["nextRun"]
    await replicas[1].flush()
    assert ((await replicas[1].queue())["nextRun"], earlier[8:13]) == (earlier, "01T00")


async def test_each_scheduled_run_may_replace_the_last(queued, landed):
    replica = await queued(queue={"schedule": "* * * * * *"}, **DAILY, ifExists="replace")
    for n in range(2):
        await replica.post([{"n": n}])
        await replica.queue_when(deliveries=0)
        assert landed() == {"all.ndjson": ndjson([{"n": n}])}


async def test_whole_files_land_in_order_and_may_replace(queued, mock_sftp, landed):
    replica = await queued(format="file", ifExists="replace")
    for name, content in ("z", b"1"), ("a", b"2"), ("z", b"3"), ("done", b""):
        await replica.put(name, content)
    await replica.deliver_queue()
    renamed = [call.target.rpartition("/")[2] for call in mock_sftp.calls_to("rename")]
    assert [*dict.fromkeys(name for name in renamed if name[0] != ".")] == ["z", "a", "done"]
    assert landed() == {"z": b"3", "a": b"2", "done": b""}


async def test_settings_that_refuse_a_queued_record_name_its_delivery(queued, landed):
    replica = await queued(**DAILY)
    _, unfit = await replica.post([{"n": 1}]), await replica.post([{"n": "private"}])
    await replica.stop()
    replica = await queued(format="csv", fileName="a.csv", columns=[{"name": "n", "type": "int64"}])
    await replica.flush()
    detail = (await replica.queue_when(cause="unfit"))["detail"]
    assert (unfit.json()["id"] in detail, "private" in detail, landed()) == (True, False, {})
    await cancel(replica, unfit)
    await replica.queue_when(deliveries=0, cause=None)
    assert landed() == {"a.csv": b"n\r\n1\r\n"}


@pytest.mark.parametrize("before", ["file", "ndjson"])
async def test_records_and_whole_files_are_never_taken_for_each_other(queued, landed, before):
    replica = await queued(format=before)
    await (replica.put("a", b"{}") if before == "file" else replica.post([{"n": 1}]))
    await replica.stop()
    replica = await queued(format="ndjson" if before == "file" else "file")
    await replica.flush()
    await replica.queue_when(cause="unfit")
    assert landed() == {}


async def test_a_new_address_gets_queued_data_only_when_it_is_released(
    queued, journal_settings, mock_sftp, landed
):
    (mock_sftp.directory / "new").mkdir()
    replica = await queued(journal_settings, **DAILY)
    old = await replica.post([{"n": 1}])
    await replica.stop()
    directory = mock_sftp.settings()["directory"] + "/new"
    replica = await queued(journal_settings, fileName="{seq}", directory=directory)
    await replica.post([{"n": 2}])
    await replica.flush()
    status = await replica.queue_when(deliveries=1, stranded=True, cause="stranded")
    assert "/v1/destinations/partner/release" in status["detail"]
    assert (await replica.delivery(old))["cause"] == "stranded"
    await replica.post([{"n": 3}])
    await replica.client.post("/v1/destinations/partner/release")
    await replica.queue_when(deliveries=1, stranded=False)
    await replica.deliver_queue()
    assert landed() == {f"new/{seq}": ndjson([{"n": n}]) for seq, n in enumerate((2, 1, 3), 1)}


async def test_a_release_waits_for_the_answer_about_an_unconfirmed_file(queued, mock_sftp, landed):
    (mock_sftp.directory / "new").mkdir()
    replica = await queued(**DAILY, ifUnconfirmed="fail")
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.target).unlink(), when="after")
    mock_sftp.drop("rename", when="after")
    url = (await replica.post([{"n": 1}])).headers["Location"] + "/confirmation"
    await replica.flush()
    await replica.queue_when(cause="unconfirmed")
    await replica.stop()
    replica = await queued(**DAILY, directory=mock_sftp.settings()["directory"] + "/new")
    await replica.client.post("/v1/destinations/partner/release")
    await replica.post([{"n": 2}], x_destination_prefix="b/")
    await replica.flush()
    await replica.queue_when(deliveries=1, stranded=True)
    while (await replica.client.post(url, json={"arrived": False})).status_code == 503:
        await asyncio.sleep(0.02)
    await replica.queue_when(deliveries=0)
    assert landed()["new/all.ndjson"] == ndjson([{"n": 1}])


async def test_a_queue_without_its_destination_stays_visible(
    queued, start_replica, journal_settings, landed
):
    replica = await queued(journal_settings, **DAILY)
    kept, unwanted = await replica.post([{"n": 1}]), await replica.post([{"n": 2}])
    await replica.stop()
    other = UNUSED_DESTINATION | {"id": "other"}
    replica = await start_replica({"destinations": [other], **journal_settings})
    [status] = (await replica.client.get("/v1/queues")).json()["queues"]
    assert (status["destination"], status["deliveries"], status["cause"]) == (
        "partner",
        2,
        "stranded",
    )
    assert await metric(replica, "stranded") == 1
    assert (await replica.client.get(kept.headers["Location"] + "/content")).json() == {"n": 1}
    assert (await cancel(replica, unwanted)).status_code == 200
    await replica.stop()
    await (await queued(journal_settings, **DAILY)).deliver_queue()
    assert landed() == {"all.ndjson": ndjson([{"n": 1}])}


@pytest.mark.parametrize("arrived", [True, False])
async def test_an_admin_decides_on_a_file_that_may_have_landed(queued, mock_sftp, landed, arrived):
    replica = await queued(**DAILY, ifUnconfirmed="fail")
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.target).unlink(), when="after")
    mock_sftp.drop("rename", when="after")
    response = await replica.post([{"n": 1}])
    await replica.flush()
    await replica.queue_when(cause="unconfirmed")
    assert [file["state"] for file in (await replica.delivery(response))["files"]] == [
        "unconfirmed"
    ]
    assert (await cancel(replica, response)).status_code == 409
    url = response.headers["Location"] + "/confirmation"
    while (answer := await replica.client.post(url, json={"arrived": arrived})).status_code == 503:
        await asyncio.sleep(0.02)
    assert answer.status_code == 200, answer.text
    await replica.queue_when(deliveries=0)
    assert (await replica.delivery(response))["state"] == "landed"
    assert landed() == ({} if arrived else {"all.ndjson": ndjson([{"n": 1}])})


async def test_a_folder_that_refuses_holds_up_no_other(queued, mock_sftp, landed):
    refusal = mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED, path="*/a/*", times=None)
    replica = await queued(**DAILY)
    for prefix in "a/", "b/":
        await replica.post([{"n": 1}], x_destination_prefix=prefix)
    await replica.flush()
    await replica.queue_when(cause="permission", deliveries=1)
    refusal.release()
    await replica.deliver_queue()
    assert list(landed()) == ["a/all.ndjson", "b/all.ndjson"]


async def test_a_spool_without_room_is_the_cause(queued, landed):
    replica = await queued(top={"spoolBytes": "1KiB"}, **DAILY)
    await replica.post(numbered(0, 1000))
    await replica.flush()
    assert "spoolBytes" in (await replica.queue_when(cause="no_room"))["detail"]
    await replica.stop()
    await (await queued(**DAILY)).queue_when(deliveries=0)
    assert landed() == {"all.ndjson": ndjson(numbered(0, 1000))}


async def test_a_queue_is_not_counted_or_pruned_as_the_journal(queued, landed):
    replica = await queued(
        top={"journal": {"maxBytes": "1MiB", "keepDays": 0}}, format="file", queue=YEARLY
    )
    content = random.Random(0).randbytes(5_000_000)
    await replica.put("a", content, "k")
    await replica.runtime.pruner.prune()
    assert (replica.journal.full, len(await replica.deliveries())) == (False, 1)
    await replica.deliver_queue()
    assert landed() == {"a": content}
