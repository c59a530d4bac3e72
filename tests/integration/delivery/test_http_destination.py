"""The http destination against a scripted receiver."""

import asyncio
import gzip
import json
import logging
import ssl
import threading
import time
from email.utils import formatdate
from itertools import pairwise

import pyarrow as pa
import pytest
from pydantic import TypeAdapter, ValidationError

from app.config.destination import AnyDestination
from app.decoding.body import decode_body
from app.destination.conversion import Conversion
from app.destination.factory import build_destination
from app.destination.options import BatchOptions
from app.errors import Cause, ClientError, RemoteError
from app.journal.queue.monitor import QueueMonitor
from app.metrics import Metrics
from app.records.base import Batch
from app.remote.http_responses import HttpResponse
from tests.support.ftp_servers import write_certificate
from tests.support.journals import journal_in_memory
from tests.support.programs import LOOPBACK, free_port, wait_until
from tests.support.receiver import Receiver, Response
from tests.support.service import ndjson

SECRET = "s3cret-0123456789"
read_settings = TypeAdapter(AnyDestination).validate_python


@pytest.fixture
async def journal():
    async with journal_in_memory() as journal:
        yield journal


@pytest.fixture
async def destination_for(journal):
    made = []

    def build(url, **settings):
        given = {"id": "api", "type": "http", "url": url, **settings}
        queues = QueueMonitor(journal, metrics := Metrics())
        made.append(build_destination(read_settings(given), metrics, None, queues))
        made[-1].start()
        return made[-1]

    yield build
    for destination in made:
        await destination.stop()


def numbered(start, stop, **fields):
    return [{"n": n, **fields} for n in range(start, stop)]


def batch_of(destination, records, record_type=""):
    groups = decode_body([ndjson(records)], "application/x-ndjson", destination.default_prefix())
    return Batch(groups, record_type=record_type)


def future_of(receipt):
    future = asyncio.get_running_loop().create_future()
    receipt.when_settled(future.set_result)
    return future


async def submit(destination, records, record_type=""):
    return future_of(await destination.submit(batch_of(destination, records, record_type)))


async def deliver(destination, records, record_type=""):
    return await (await submit(destination, records, record_type))


async def test_records_arrive_in_order_in_bodies_of_at_most_max_batch_bytes(
    running, destination_for
):
    receiver = running(Receiver())
    destination = destination_for(receiver.url + "/in?a=b", maxBatchBytes="64 KiB")
    edges = [0]
    for size in [20_000, 1, 1] * 4:  # a small batch is ready long before the large one ahead of it
        edges.append(edges[-1] + size)
    batches = [numbered(a, b, text="é" * 9) for a, b in pairwise(edges)]

    outcomes = await asyncio.gather(*[await submit(destination, batch) for batch in batches])

    assert [outcome.records for outcome in outcomes] == [len(batch) for batch in batches]
    assert [r["n"] for post in receiver.posts for r in post.records] == list(range(edges[-1]))
    assert 60_000 < max(len(post.body) for post in receiver.posts) <= 65_536
    assert len(set(receiver.header("Idempotency-Key"))) == len(receiver.posts)
    assert {post.path for post in receiver.posts} == {"/in?a=b"}
    assert set(receiver.header("Content-Type")) == {"application/x-ndjson"}
    assert destination.budget.used == 0


@pytest.mark.parametrize("name", ["gzip", "zstd"])
async def test_bodies_are_compressed(running, destination_for, name):
    receiver = running(Receiver(Response(204)))

    outcome = await deliver(destination_for(receiver.url, compression=name), numbered(0, 500))

    (post,) = receiver.posts
    unpack = {
        "gzip": gzip.decompress,
        "zstd": lambda b: pa.input_stream(pa.py_buffer(b), "zstd").read(),
    }
    assert unpack[name](post.body) == ndjson(numbered(0, 500))
    assert (post.headers["Content-Encoding"], outcome.records) == (name, 500)


@pytest.mark.parametrize("status", [None, 408, 409, 429, 500, 502, 503])
async def test_a_retry_repeats_the_key_and_nothing_overtakes_it(running, destination_for, status):
    receiver = running(Receiver(Response(status), Response(status)))
    destination = destination_for(receiver.url)

    outcomes = await asyncio.gather(*[await submit(destination, [{"n": n}]) for n in (1, 2)])

    assert [outcome.error for outcome in outcomes] == [None, None]
    assert [post.records[0]["n"] for post in receiver.posts] == [1, 1, 1, 2]
    first, second, third, other = receiver.header("Idempotency-Key")
    assert first == second == third != other


async def test_retry_after_is_waited_out(running, destination_for):
    receiver = running(Receiver(Response(429, {"Retry-After": 1})))

    assert (await deliver(destination_for(receiver.url), [{}])).records == 1
    assert receiver.posts[1].time - receiver.posts[0].time > 0.95


async def test_a_long_retry_after_keeps_later_batches_away_too(running, destination_for):
    receiver = running(Receiver(Response(503, {"Retry-After": 900})))
    destination = destination_for(receiver.url)

    errors = [(await deliver(destination, [{}])).error for _ in range(2)]

    assert all(isinstance(e, RemoteError) and "Retry-After" in str(e) for e in errors)
    assert len(receiver.posts) == 1


def test_retry_after_is_read_in_both_forms():
    def seconds(text):
        return HttpResponse(503, text, b"").retry_after

    assert 90 < seconds(formatdate(time.time() + 100, usegmt=True)) <= 100
    assert [seconds(t) for t in ("7", "1e99", "-1", "nan", "soon", None)] == [7, 3600, 0, 0, 0, 0]


@pytest.mark.parametrize("status", [400, 413, 422])
async def test_a_refusal_is_final_and_harms_no_other_batch(running, destination_for, status):
    receiver = running(Receiver(Response(), Response(status)))
    destination = destination_for(receiver.url)

    before, refused, after = await asyncio.gather(
        *[await submit(destination, [{"n": n}]) for n in range(3)]
    )

    assert isinstance(refused.error, ClientError)
    assert f"answered {status}" in str(refused.error)
    assert (before.records, refused.records, after.records, len(receiver.posts)) == (1, 0, 1, 3)
    assert destination.status().up


async def test_giving_up_fails_the_queue_and_says_what_may_have_arrived(running, destination_for):
    receiver = running(Receiver(usual=lambda post: Response(None)))
    destination = destination_for(receiver.url, retryForSecs=1)
    waiting = [await submit(destination, [{"n": n}]) for n in range(3)]

    outcomes = await asyncio.gather(*waiting)

    assert [outcome.error.cause for outcome in outcomes] == [Cause.CONNECTION] * 3
    assert [len(outcome.unconfirmed) for outcome in outcomes] == [1, 0, 0]
    assert {post.records[0]["n"] for post in receiver.posts} == {0}
    receiver.script.append(Response())
    assert (await deliver(destination, [{"n": 3}])).records == 1


async def test_a_batch_still_being_prepared_overtakes_none_that_is_given_up(
    running, destination_for
):
    answering, decoding = threading.Event(), threading.Event()
    receiver = running(Receiver(usual=lambda _: answering.wait(60) and Response(503)))
    destination = destination_for(receiver.url, retryForSecs=0)
    first = await submit(destination, [{"n": 0}])
    await asyncio.to_thread(wait_until, lambda: receiver.posts)
    batch, slow = batch_of(destination, [{"n": 1}]), destination._ingest.repeats.for_source(None)
    accepting = asyncio.create_task(
        destination._ingest.accept(
            Conversion(lambda: decoding.wait(60) and batch, 2**20, BatchOptions(0)),
            destination.budget.lease(),
            slow,
        )
    )
    await asyncio.sleep(0)  # it has been accepted
    answering.set()
    outcomes = [await first]
    receiver.usual = lambda _: Response()
    newcomer = await submit(destination, [{"n": 2}])
    decoding.set()
    await accepting
    outcomes += [await future_of(slow.response), await newcomer]

    assert all("answered 503" in str(outcome.error) for outcome in outcomes)
    assert (await deliver(destination, [{"n": 3}])).records == 1
    assert [post.records[0]["n"] for post in receiver.posts] == [0, 3]


@pytest.mark.slow
async def test_a_silent_receiver_is_a_stall(running, relay_to, destination_for):
    relay = relay_to(running(Receiver()))
    relay.freeze()
    url = f"http://{LOOPBACK}:{relay.port}"

    outcome = await deliver(destination_for(url, stallAfterSecs=5, retryForSecs=0), [{}])

    assert outcome.error.cause is Cause.STALL


async def test_neither_redirect_nor_ambient_settings_are_followed(
    running, destination_for, monkeypatch, tmp_path
):
    elsewhere = running(Receiver())
    receiver = running(Receiver(Response(307, {"Location": elsewhere.url})))
    (tmp_path / "netrc").write_text(f"machine {LOOPBACK} login me password {SECRET}\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)

    outcome = await deliver(destination_for(receiver.url), [{}])

    assert outcome.error.permanent
    assert "Redirects are not followed" in str(outcome.error)
    assert (receiver.header("Authorization"), elsewhere.posts) == ([None], [])


async def test_headers_carry_rotated_credentials_the_prefix_and_the_type(
    running, destination_for, tmp_path
):
    receiver = running(Receiver())
    secret = tmp_path / "secret"
    secret.write_text("one\n")
    place = {"file": str(secret)}
    headers = {"X-Key": {"credential": place}, "Content-Type": "application/jsonl"}
    destination = destination_for(receiver.url, token=place, headers=headers)

    await deliver(destination, [{}])
    secret.write_text("two\n")
    await deliver(destination, [{"a": 1, "__destination": {"prefix": "eu/"}}], "order")

    assert receiver.header("Authorization") == ["Bearer one", "Bearer two"]
    assert receiver.header("X-Key") == ["one", "two"]
    assert receiver.header("Content-Type") == ["application/jsonl"] * 2
    assert receiver.header("X-Destination-Prefix") == [None, "eu/"]
    assert receiver.header("X-Record-Type") == [None, "order"]
    assert receiver.posts[1].records == [{"a": 1}]


async def test_no_secret_or_record_reaches_a_log_or_an_answer(
    running, destination_for, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    like_ours = {"type": "about:blank", "cause": "unauthorized", "detail": f"who is {SECRET}?"}
    receiver = running(
        Receiver(
            Response(401, body=json.dumps(like_ours).encode()),
            Response(422, body=b'{"detail": "bad value: private"}'),
            Response(302, {"Location": f"/{SECRET}"}),
            Response(None),
        )
    )
    (secret := tmp_path / "secret").write_text(SECRET)
    url = f"{receiver.url}/{SECRET}?key={SECRET}"
    destination = destination_for(url, token={"file": str(secret)}, retryForSecs=0)

    errors = [(await deliver(destination, [{"a": "private"}])).error for _ in range(4)]
    secret.write_text(f"{SECRET}\n{SECRET}")
    errors.append((await deliver(destination, [{}])).error)

    assert all(errors)
    assert errors[0].cause is errors[4].cause is Cause.SIGN_IN
    shown = (
        f"{errors} {[vars(record) for record in caplog.records]} {destination.status().last_error}"
    )
    assert SECRET not in shown
    assert "private" not in shown


async def test_up_is_known_before_the_first_batch(running, destination_for):
    receiver = running(Receiver())
    there, absent = (
        destination_for(receiver.url),
        destination_for(f"http://{LOOPBACK}:{free_port()}"),
    )

    await asyncio.to_thread(wait_until, lambda: there.status().up and absent.status().last_error)

    assert "Connection refused" in absent.status().last_error.message
    assert (absent.status().up, receiver.posts) == (False, [])


async def test_https_needs_a_trusted_certificate(running, destination_for, tmp_path):
    certificate, key = write_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    receiver = running(Receiver(tls=tls))

    refused = await deliver(destination_for(receiver.url), [{"n": 1}])
    trusted = await deliver(destination_for(receiver.url, caFile=str(certificate)), [{"n": 2}])

    assert "caFile" in str(refused.error)
    assert (refused.unconfirmed, trusted.records) == ([], 1)
    assert [post.records for post in receiver.posts] == [[{"n": 2}]]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"url": "orders.example.com"}, "starts with http://"),
        ({"url": "https://orders.example.com:99999"}, "starts with http://"),
        ({"url": f"https://me:{SECRET}@orders.example.com"}, "no user name or password"),
        ({"token": SECRET}, "never the secret itself"),
        ({"headers": {"Idempotency-Key": "a"}}, "set by sftpost itself"),
        ({"headers": {f"X-Key: {SECRET}": "a"}}, "no space or colon"),
        ({"headers": {"X-Key": f"{SECRET}\r\nX: y"}}, "one line of text"),
        ({"caFile": "/nowhere.pem"}, "PEM certificates"),
        ({"format": "parquet"}, "Extra inputs"),
    ],
)
def test_wrong_settings_are_named_without_their_value(settings, fault):
    with pytest.raises(ValidationError) as caught:
        read_settings({"id": "api", "type": "http", "url": "https://example.com", **settings})

    (error,) = caught.value.errors()
    assert fault in error["msg"]
    assert SECRET not in error["msg"]
