"""An `http` destination with a queue, and one whose receiver has a queue."""

import json

import pytest

from tests.support.queues import YEARLY, numbered
from tests.support.receiver import Receiver, Response

QUEUED = json.dumps({"id": "0" * 16, "state": "queued", "records": 1}).encode()


@pytest.fixture
def posting_to(running, start_replica, tmp_path):
    def start(receiver, on=None, **settings):
        destination = {"id": "partner", "type": "http", "url": running(receiver).url, **settings}
        return start_replica({"destinations": [destination], **(on or {"stateDir": tmp_path})})

    return start


async def test_a_backlog_is_posted_in_order_within_the_body_limit(posting_to):
    receiver = Receiver(Response(None))
    replica = await posting_to(receiver, queue=YEARLY, maxBatchBytes="2KiB")
    for start in range(0, 1000, 100):
        assert (await replica.post(numbered(start, start + 100))).status_code == 202
    await replica.deliver_queue()
    lost, *posts = receiver.posts
    assert [record for post in posts for record in post.records] == numbered(0, 1000)
    assert max(len(post.body) for post in posts) <= 2048
    keys = receiver.header("Idempotency-Key")
    assert (lost.body, keys[0], len(set(keys))) == (posts[0].body, keys[1], len(posts))


async def test_a_retry_has_the_same_body_although_more_was_queued(posting_to):
    receiver = Receiver(Response(503))
    replica = await posting_to(receiver, queue={})
    await replica.post([{"n": 0}])
    await replica.queue_when(cause="server")
    await replica.post([{"n": 1}])
    await replica.queue_when(deliveries=0)
    assert [post.records for post in receiver.posts] == [[{"n": 0}], [{"n": 0}], [{"n": 1}]]


async def test_the_delivery_that_the_receiver_refuses_is_found(posting_to):
    receiver = Receiver(usual=lambda post: Response(422 if {"n": 1} in post.records else 200))
    replica = await posting_to(receiver, queue=YEARLY)
    responses = [await replica.post([{"n": n}]) for n in range(3)]
    await replica.flush()
    while (
        responses[1].json()["id"]
        not in (await replica.queue_when(deliveries=2, cause="unfit"))["detail"]
    ):
        pass
    while (await replica.client.delete(responses[1].headers["Location"])).status_code == 409:
        pass
    await replica.queue_when(deliveries=0)
    taken = [post.records for post in receiver.posts if {"n": 1} not in post.records]
    assert taken == [[{"n": 0}], [{"n": 2}]]


async def test_another_sftposts_202_is_passed_on(posting_to, journal_settings):
    receiver = Receiver(usual=lambda _: Response(202, body=QUEUED))
    replica = await posting_to(receiver, journal_settings)
    responses = [await replica.post([{"n": 1}], key) for key in (None, "k", "k")]
    assert [(each.status_code, each.json()["records"]) for each in responses] == [(202, 1)] * 3
    assert len(receiver.posts) == 2
    for response in responses:
        delivery = (await replica.client.get(response.headers["Location"])).json()
        assert (delivery["state"], delivery["cause"], delivery["landedAt"]) == (
            "queued",
            "receiver_queue",
            None,
        )
    assert (await replica.client.delete(responses[0].headers["Location"])).status_code == 409


async def test_a_queue_does_not_call_the_receivers_queue_landed(posting_to):
    replica = await posting_to(Receiver(Response(202, body=QUEUED)), queue={})
    response = await replica.post([{"n": 1}], "k")
    await replica.queue_when(deliveries=0)
    assert (await replica.delivery(response))["cause"] == "receiver_queue"
    assert (await replica.post([{"n": 1}], "k")).status_code == 202


@pytest.mark.parametrize(
    "body", [b"", b'{"id": "1", "status": "accepted"}', b'{"id": "1", "state": "queued"}']
)
async def test_other_receivers_202_stays_200(posting_to, body):
    replica = await posting_to(Receiver(Response(202, body=body)))
    assert (await replica.post([{"n": 1}])).status_code == 200
