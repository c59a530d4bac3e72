"""What a client gets from a destination with a queue, on both databases."""

import asyncio
import hashlib
import json
import random

import pytest

from app.units import KIB, MIB
from tests.support.journals import eventually, in_postgresql
from tests.support.queues import YEARLY, numbered, stored_rows, until_nothing_is_stored
from tests.support.service import ndjson

DAILY = {"fileName": "all.ndjson"}


async def test_a_202_is_followed_to_its_file(queued, journal_settings, landed):
    replica = await queued(journal_settings, **DAILY)
    response = await replica.post(numbered(0, 3))
    body, status = response.json(), await replica.queue()
    assert response.status_code == 202
    assert body == {"id": body["id"], "state": "queued", "records": 3, "dueAt": status["nextRun"]}
    waiting = (await replica.client.get(response.headers["Location"])).json()
    assert (waiting["state"], waiting["dueAt"], waiting["files"]) == ("queued", body["dueAt"], [])
    assert (status["deliveries"], status["overdueSeconds"], landed()) == (1, 0, {})
    assert status["bytes"] >= len(ndjson(numbered(0, 3)))
    assert [each["id"] for each in await replica.deliveries(state="queued")] == [body["id"]]

    await replica.deliver_queue()
    delivery, content = await replica.delivery(response), ndjson(numbered(0, 3))
    assert landed() == {"all.ndjson": content}
    assert (delivery["state"], delivery["dueAt"], delivery["cause"]) == ("landed", None, None)
    [file] = delivery["files"]
    assert (file["records"], file["sha256"]) == (3, hashlib.sha256(content).hexdigest())
    assert ((await replica.queue())["bytes"], await stored_rows(replica)) == (0, 0)


async def test_the_batches_of_three_replicas_keep_their_order(queued, journal_settings, landed):
    tier = await asyncio.gather(*(queued(journal_settings, **DAILY) for _ in range(3)))
    for n in range(30):
        assert (await tier[n % 3].post(numbered(n * 2, n * 2 + 2))).status_code == 202
    await tier[1].deliver_queue()
    assert landed() == {"all.ndjson": ndjson(numbered(0, 60))}


async def test_a_file_of_many_deliveries_lists_each(queued, journal_settings, landed):
    replica = await queued(journal_settings, **DAILY)
    responses = await asyncio.gather(*(replica.post([{"n": n}]) for n in range(1100)))
    await replica.deliver_queue()
    assert sorted(json.loads(line)["n"] for line in landed()["all.ndjson"].splitlines()) == [
        *range(1100)
    ]
    for response in responses[::157]:
        assert [file["records"] for file in (await replica.delivery(response))["files"]] == [1]


async def test_a_key_is_queued_once(queued, journal_settings, landed):
    tier = await asyncio.gather(*(queued(journal_settings, **DAILY) for _ in range(2)))
    responses = await asyncio.gather(*(replica.post([{"n": 1}], "k") for replica in tier * 3))
    assert {(each.status_code, each.json()["id"]) for each in responses} == {
        (202, responses[0].json()["id"])
    }
    assert {each.json()["dueAt"] for each in responses} == {(await tier[0].queue())["nextRun"]}
    assert sum("Idempotent-Replayed" not in each.headers for each in responses) == 1
    assert (await tier[0].post([{"n": 2}], "k")).status_code == 422
    await tier[0].deliver_queue()
    repeat = await tier[1].post([{"n": 1}], "k")
    assert (repeat.status_code, repeat.headers["Idempotent-Replayed"]) == (200, "true")
    assert [(file["path"], file["records"]) for file in repeat.json()["files"]] == [
        ("all.ndjson", 1)
    ]
    assert landed() == {"all.ndjson": ndjson([{"n": 1}])}


async def test_a_key_outlasts_a_change_of_the_settings(queued, landed):
    direct = await queued(queue={}, filePerBatch=True, **DAILY)
    first = await direct.post([{"n": 1}], "landed")
    await direct.queue_when(deliveries=0)
    await direct.stop()
    waiting = await queued(fileName="b.ndjson")
    second = await waiting.post([{"n": 2}], "queued")
    await waiting.stop()
    strict = await queued(columns=[{"name": "other", "type": "int64", "required": True}])
    for key, records, status, earlier in ("landed", 1, 200, first), ("queued", 2, 202, second):
        repeat = await strict.post([{"n": records}], key)
        assert (repeat.status_code, repeat.json()["id"]) == (status, earlier.json()["id"])
    assert (await strict.post([{"n": 3}], "new")).status_code == 422


async def test_a_full_queue_gives_429_until_it_is_delivered(queued, journal_settings):
    replica = await queued(journal_settings, queue=YEARLY | {"maxBytes": "10KiB"})
    batch = [{"text": "x" * 3 * KIB}]
    assert [(await replica.post(batch, f"k{n}")).status_code for n in range(3)] == [202] * 3
    full = await replica.post(batch, "k3")
    assert (full.status_code, full.json()["cause"]) == (429, "queue_full")
    assert full.headers["Retry-After"] == "30"
    assert (await replica.post(batch, "k0")).status_code == 202
    assert "larger than queue.maxBytes" in (await replica.post(batch * 4)).json()["detail"]
    assert len(await replica.deliveries()) == 3
    await replica.deliver_queue()
    assert (await replica.post(batch, "k3")).status_code == 202


async def test_bad_records_are_refused_or_left_out_before_the_202(queued, landed):
    columns = [{"name": "n", "type": "int64"}]
    replica = await queued(format="csv", columns=columns, maxErrorCount=1, fileName="a.csv")
    assert (await replica.post([{"n": "x"}, {"n": "y"}, {"n": 0}])).status_code == 422
    assert (await replica.post([{"n": 1}], x_destination_prefix="../")).status_code == 422
    response = await replica.post([{"n": 1}, {"n": "x"}, {"n": 2}])
    assert (response.json()["records"], response.json()["rejected"][0]["record"]) == (2, 2)
    await replica.post(b"n\n3\nx\n4\n", content_type="text/csv")
    await replica.deliver_queue()
    assert landed() == {"a.csv": b"n\r\n1\r\n2\r\n3\r\n4\r\n"}


async def test_a_batch_without_records_gets_200(queued):
    replica = await queued(**DAILY)
    response = await replica.post(b"")
    assert (response.status_code, response.json()["files"]) == (200, [])
    assert (await replica.queue())["deliveries"] == 0


@pytest.mark.parametrize("size", [0, 100, 11 * MIB])
async def test_a_whole_file_lands_as_it_was_sent(queued, journal_settings, landed, size):
    replica, content = (
        await queued(journal_settings, format="file"),
        random.Random(1).randbytes(size),
    )

    async def parts():
        for start in range(0, size, 300_000):
            yield content[start : start + 300_000]

    responses = [await replica.put("in/a.bin", parts(), "k") for _ in range(2)]
    assert [response.status_code for response in responses] == [202, 202]
    assert (await replica.put("in/a.bin", b"other", "k")).status_code == 422
    assert (await replica.queue())["bytes"] == size
    download = await replica.client.get(responses[0].headers["Location"] + "/content")
    assert download.content == content
    await replica.deliver_queue()
    assert landed() == {"in/a.bin": content}
    assert (await replica.put("in/a.bin", content, "k")).json()["files"][0]["bytes"] == size
    assert await stored_rows(replica) == 0


async def test_a_file_that_is_refused_midway_leaves_nothing(queued, journal_settings):
    replica = await queued(journal_settings, format="file", queue=YEARLY | {"maxBytes": "9MiB"})

    async def parts(count):
        for n in range(count):
            yield random.Random(n).randbytes(MIB)

    assert (await replica.put("large", parts(20))).status_code == 429
    assert (await replica.put("announced", bytes(10 * MIB))).status_code == 429
    await until_nothing_is_stored(replica)
    digest = {"Content-Digest": f"sha-256=:{'A' * 43}=:"}
    url = "/v1/destinations/partner/files/wrong"
    assert (await replica.client.put(url, content=parts(7), headers=digest)).status_code == 400
    await until_nothing_is_stored(replica)
    assert await replica.deliveries() == []


async def test_with_file_per_batch_each_batch_is_its_own_file(queued, landed):
    replica = await queued(filePerBatch=True, format="csv", maxObjectBytes="64KiB")
    for name, body in ("a.csv", b"n\n1\n"), ("b.csv.gz", b"n\n2\n"), ("empty.csv", b"n,m\n"):
        response = await replica.post(body, content_type="text/csv", x_file_name=name)
        assert response.status_code == 202
    assert (await replica.post(numbered(0, 20_000), x_file_name="c.csv")).status_code == 413
    await replica.deliver_queue()
    assert landed() == {"a.csv": b"n\r\n1\r\n", "b.csv.gz": b"n\r\n2\r\n", "empty.csv": b"n,m\r\n"}


@pytest.mark.slow
async def test_with_the_database_down_a_batch_gets_503(queued, postgresql, landed):
    replica = await queued(in_postgresql(postgresql.new_database()), **DAILY)
    await replica.post([{"n": 1}])
    postgresql.stop()
    response = await replica.post([{"n": 2}])
    assert (response.status_code, response.json()["cause"]) == (503, "journal_down")
    assert (await replica.client.get("/metrics")).status_code == 200
    postgresql.start()
    await eventually(lambda: replica.journal.up)
    await replica.deliver_queue()
    assert landed() == {"all.ndjson": ndjson([{"n": 1}])}
