"""Keys and counters through the HTTP API, across replicas, restarts and outages."""

import asyncio
import hashlib
import zipfile

import asyncssh
import httpx
import pytest

from app.journal import leases
from tests.support.files import landed_records, visible_files
from tests.support.journals import eventually, in_postgresql, rows
from tests.support.receiver import Receiver, Response
from tests.support.replicas import key_header

RECORDS = [{"n": 1}, {"n": 2}]
NUMBERED = {"prefix": "", "fileName": "{seq}.ndjson", "filePerBatch": True}


@pytest.fixture
def config(mock_sftp, journal_settings):
    def make(**overrides):
        destination = {"id": "partner", **mock_sftp.settings(**overrides)}
        return {"destinations": [destination], **journal_settings}

    return make


@pytest.fixture
def start_tier(start_replica):
    return lambda config: asyncio.gather(*(start_replica(config) for _ in range(3)))


def landed(server):
    return sorted(record["n"] for record in landed_records(server.directory))


def names(server):
    return {path.name for path in visible_files(server.directory)}


def is_replay(response):
    assert response.status_code == 200, response.text
    return response.headers.get("Idempotent-Replayed") == "true"


def assert_one_delivery(responses):
    assert sorted(map(is_replay, responses)) == [False] + [True] * (len(responses) - 1)
    assert [response.json() for response in responses] == [responses[0].json()] * len(responses)


async def test_one_key_sent_to_three_replicas_makes_one_file(config, start_tier, mock_sftp):
    tier = await start_tier(config())
    responses = await asyncio.gather(*(replica.post(RECORDS, "k") for replica in tier * 2))
    assert_one_delivery(responses)
    [path], [file] = visible_files(mock_sftp.directory), responses[0].json()["files"]
    assert file["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    for replica in tier:
        assert (await replica.post([{"n": 3}], "k")).status_code == 422
    assert landed(mock_sftp) == [1, 2]


async def test_a_restart_keeps_the_keys(config, start_replica, mock_sftp):
    responses = []
    for _ in range(2):
        replica = await start_replica(config())
        responses.append(await replica.post(RECORDS, "k"))
        await replica.stop()
    assert_one_delivery(responses)
    assert landed(mock_sftp) == [1, 2]


async def test_a_whole_file_lands_once(config, start_tier, mock_sftp):
    tier, content = await start_tier(config(format="file", prefix="")), b"pay\n" * 100_000
    responses = await asyncio.gather(*(replica.put("a.txt", content, "k") for replica in tier))
    [path] = visible_files(mock_sftp.directory)
    assert path.read_bytes() == content
    path.unlink()  # the partner collects it
    assert_one_delivery([*responses, await tier[1].put("a.txt", content, "k")])
    assert (await tier[2].put("a.txt", b"other", "k")).status_code == 422
    assert (await tier[2].put("b.txt", content, "k")).status_code == 422
    assert visible_files(mock_sftp.directory) == []
    assert len(mock_sftp.calls_to("rename")) == 1


async def test_a_repeat_writes_only_what_did_not_land(config, start_tier, mock_sftp):
    first, second, third = await start_tier(config(retryForSecs=0))
    batch = [{"n": n, "__destination": {"prefix": "ab"[n % 2] + "/"}} for n in range(6)]
    denied = mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED, path="*/b/*", times=None)
    failed = await first.post(batch, "k")
    assert failed.status_code == 503
    assert landed(mock_sftp) == [0, 2, 4]
    denied.release()
    responses = [await replica.post(batch, "k") for replica in (second, third)]
    assert_one_delivery(responses)
    assert landed(mock_sftp) == list(range(6))
    body = responses[0].json()
    assert (body["id"], body["records"], len(body["files"])) == (failed.json()["id"], 6, 2)
    assert failed.json()["landed"][0] in body["files"]


@pytest.mark.slow
async def test_kill_9_at_a_rename_repeats_no_record_and_no_number(
    config, start_service, start_replica, mock_sftp
):
    """The server runs the rename late. `test_formats.py` has one that ran before the kill."""
    service = start_service(config(**NUMBERED))
    answered = service.post([{"n": 1}], headers=key_header("first"))
    rename = mock_sftp.hold("rename")
    cut = asyncio.create_task(asyncio.to_thread(service.post, [{"n": 2}], headers=key_header("k")))
    await eventually(lambda: rename.calls)
    service.kill()
    with pytest.raises(httpx.TransportError):
        await cut

    replica = await start_replica(config(**NUMBERED))
    [(dead,), _] = await rows(replica.journal, "SELECT id FROM sftpost_leases ORDER BY id")
    key_life = replica.journal.key_life
    await replica.journal.transact(lambda t, _: leases.end_lease(t, dead, key_life))  # saves 18 s
    assert_one_delivery([answered, await replica.post([{"n": 1}], "first")])
    assert not is_replay(await replica.post([{"n": 2}], "k"))
    rename.release()
    assert not is_replay(await replica.post([{"n": 3}]))
    assert landed(mock_sftp) == [1, 2, 3]
    assert names(mock_sftp) == {"1.ndjson", "2.ndjson", "3.ndjson"}
    assert [delivery["state"] for delivery in await replica.deliveries()] == ["landed"] * 3


async def test_replicas_share_counters_and_a_refused_batch_takes_no_number(
    config, start_tier, mock_sftp
):
    tier = await start_tier(config(**NUMBERED | {"fileName": "%Y%m%d-{daySeq}-{seq}.ndjson"}))

    async def send(replica, n):
        assert (await replica.post(b"{broken", f"k{n}")).status_code == 400
        assert not is_replay(await replica.post([{"n": n}], f"k{n}" if n % 2 else None))

    await asyncio.gather(*(send(tier[n % 3], n) for n in range(12)))
    assert landed(mock_sftp) == list(range(12))
    parts = [name.removesuffix(".ndjson").split("-") for name in names(mock_sftp)]
    assert sorted(int(seq) for _, _, seq in parts) == list(range(1, 13))
    for today in {day for day, _, _ in parts}:
        numbers = sorted(int(number) for day, number, _ in parts if day == today)
        assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.slow
async def test_while_the_database_is_down_only_batches_without_a_key_land(
    shared_postgresql, postgresql_url, relay_to, start_replica, mock_sftp
):
    relay = relay_to(shared_postgresql)
    url = postgresql_url.replace(f":{shared_postgresql.port}/", f":{relay.port}/")
    destination = {"id": "partner", **mock_sftp.settings()}
    replica = await start_replica({"destinations": [destination], **in_postgresql(url)})
    relay.refuse()
    relay.cut()
    refused = await replica.post([{"n": 1}], "k")
    assert (refused.status_code, refused.json()["cause"]) == (503, "journal_down")
    assert not is_replay(plain := await replica.post([{"n": 2}]))
    assert landed(mock_sftp) == [2]
    metrics = (await replica.client.get("/metrics")).text
    assert 'sftpost_journal_missed_deliveries_total{destination="partner"} 1.0' in metrics
    assert "sftpost_journal_up 0.0" in metrics

    relay.accept()
    await eventually(lambda: replica.journal.up)
    [late] = await replica.deliveries()
    assert (late["id"], late["state"]) == (plain.json()["id"], "landed")
    assert [file["sha256"] for file in late["files"]] == [plain.json()["files"][0]["sha256"]]
    assert not is_replay(await replica.post([{"n": 1}], "k"))
    assert landed(mock_sftp) == [1, 2]


@pytest.mark.slow
async def test_in_an_outage_a_batch_without_a_key_joins_no_file_with_keyed_records(
    shared_postgresql, postgresql_url, relay_to, start_replica, mock_sftp
):
    relay = relay_to(shared_postgresql)
    url = postgresql_url.replace(f":{shared_postgresql.port}/", f":{relay.port}/")
    destination = {"id": "partner", **mock_sftp.settings(holdSecs=60)}
    replica = await start_replica({"destinations": [destination], **in_postgresql(url)})
    batches = "/v1/destinations/partner/batches"
    keyed = asyncio.create_task(replica.client.post(batches, json=RECORDS, headers=key_header("k")))
    await eventually(lambda: replica.runtime.destinations["partner"].open_files)
    relay.refuse()
    relay.cut()
    assert (await replica.client.get("/v1/deliveries")).status_code == 503
    assert not is_replay(await replica.post([{"n": 3}]))
    assert landed(mock_sftp) == [3]
    relay.accept()
    has_landed = (await keyed).status_code == 200  # if the database came back in time
    assert landed(mock_sftp) == ([1, 2, 3] if has_landed else [3])


async def test_a_zipped_file_keeps_the_number_in_its_entry_when_its_key_is_retried(
    config, start_replica, mock_sftp
):
    zipped = {"compression": "zip", "fileName": "{seq}.zip", "entryName": "{seq}.csv"}
    replica = await start_replica(config(format="file", prefix="", retryForSecs=0, **zipped))
    denied = mock_sftp.fail("rename", asyncssh.FX_PERMISSION_DENIED, times=None)
    for key in ("same", "same", "changed"):
        assert (await replica.put("a", b"x", key)).status_code == 503
    denied.release()
    assert not is_replay(await replica.put("a", b"x", "same"))
    assert (await replica.put("a", b"y", "changed")).status_code == 503  # it was zipped as 2.csv
    assert not is_replay(await replica.put("a", b"y", "changed"))
    entries = {
        name: zipfile.ZipFile(mock_sftp.directory / name).namelist() for name in names(mock_sftp)
    }
    assert entries == {"1.zip": ["1.csv"], "3.zip": ["3.csv"]}


@pytest.mark.parametrize("arrived", [False, True])
async def test_an_answer_for_a_data_file_does_not_cover_its_control_file(
    config, start_replica, mock_sftp, caplog, arrived
):
    settings = {"controlFile": {"extension": ".ok"}, "ifUnconfirmed": "fail"}
    replica = await start_replica(config(format="file", prefix="", **settings))
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.path).unlink(), skip=1)
    mock_sftp.drop("rename", skip=1)
    assert (await replica.put("a", b"x", "k")).status_code == 503
    repeat = (await replica.put("a", b"x", "k")).json()
    assert ([file["path"] for file in repeat["landed"]], "unconfirmed" in repeat) == (["a"], False)
    assert "its control file a.ok" in repeat["detail"]
    assert "file landed without its control file" in caplog.text
    [delivery] = await replica.deliveries(state="unconfirmed")
    assert [(f["state"], f["controlFile"]) for f in delivery["files"]] == [("incomplete", "a.ok")]

    url = f"/v1/deliveries/{delivery['id']}/confirmation"
    for path in (None, "a"):
        refused = await replica.client.post(url, json={"arrived": True, "path": path})
        assert (refused.status_code, "answer for the path a.ok" in refused.text) == (409, True)
    answered = await replica.client.post(url, json={"arrived": arrived, "path": "a.ok"})
    assert answered.status_code == 200
    assert is_replay(await replica.put("a", b"x", "k"))
    assert names(mock_sftp) == ({"a"} if arrived else {"a", "a.ok"})


async def test_an_http_destination_gets_a_keyed_batch_once(journal_settings, running, start_tier):
    receiver = running(Receiver(Response(503)))
    destination = {"id": "partner", "type": "http", "url": receiver.url, "retryForSecs": 0}
    tier = await start_tier({"destinations": [destination], **journal_settings})
    assert (await tier[0].post(RECORDS, "k")).status_code == 503
    assert_one_delivery(await asyncio.gather(*(replica.post(RECORDS, "k") for replica in tier)))
    assert [post.records for post in receiver.posts] == [RECORDS] * 2
    [refused, accepted] = receiver.header("Idempotency-Key")
    assert refused == accepted is not None
