"""More is offered than the buffer holds: memory stays bounded, and everybody gets an answer."""

import gzip
import random
from collections import Counter

import pytest
import zstandard

from app.destination.batch_reader import MAX_HELD_REQUESTS
from app.units import MIB
from tests.support.files import read_bytes, temporary_sizes, visible_files
from tests.support.memory import memory, peak_memory
from tests.support.openssh import OpenSSH
from tests.support.programs import wait_until
from tests.support.raw_http import ConcurrentClients, head, probing, request

BUFFER = 64 * MIB
ALLOWANCE = 150 * MIB
CALLERS = 1000
LINE_BYTES = 320


def lines(size, *, alike=False):
    chance = random.Random(1)
    if alike:
        return lines(LINE_BYTES) * (size // LINE_BYTES)
    fillers = (chance.randbytes(150).hex().encode() for _ in range(size // LINE_BYTES))
    return b"".join(b'{"id":%6d,"x":"%b"}\n' % pair for pair in enumerate(fillers))


def chunked(body):
    return [head(None), b"%x\r\n" % len(body), body, b"\r\n0\r\n\r\n"]


def gzipped(body):
    return request(gzip.compress(body, 1), Content_Encoding="gzip")


def zstd(body):
    return request(zstandard.compress(body), Content_Encoding="zstd")


class Siege:
    """The destination `partner` is behind a relay, and `other` on a healthy server of its own."""

    def __init__(self, running, relay_to, start_service, **settings):
        self.server = running(OpenSSH())
        self.relay = relay_to(self.server)
        partner = self.server.settings(port=self.relay.port, bufferBytes=BUFFER, **settings)
        other = running(OpenSSH()).settings()
        self.service = start_service(
            {"destinations": [{"id": "partner", **partner}, {"id": "other", **other}]}
        )
        self.assert_lands("partner")
        self.assert_lands("other")
        self._idle = memory(self.service)
        self.clients = running(ConcurrentClients(self.service.port))

    def gauge(self, name):
        return self.service.metric(f"sftpost_{name}", destination="partner")

    def statuses(self):
        return Counter(getattr(reply, "status", reply) for reply in list(self.clients.replies))

    def assert_lands(self, destination):
        headers = {"X-Destination-Prefix": "single/"}
        assert self.service.post([{"id": 1}], destination, headers=headers).status_code == 200

    def assert_recovers(self, records_each):
        """Every caller is answered, and what landed is exactly what the answers say."""
        self.relay.thaw()
        acknowledged, doubtful = Counter(), Counter()
        for reply in self.clients.wait():
            if reply.status in (429, 503):
                assert int(reply.headers["retry-after"]) > 0
            if reply.status == 200:
                assert reply.body["records"] == records_each
            for file in reply.body.get("files", ()):
                acknowledged[file["path"]] += file["records"]
            for file in [*reply.body.get("landed", ()), *reply.body.get("unconfirmed", ())]:
                doubtful[file["path"]] += file["records"]
        self.assert_lands("partner")
        inbox = self.server.directory
        found = Counter()
        for file in visible_files(inbox):
            if file.parent.name != "single":
                found[str(file.relative_to(inbox))] = read_bytes(file).count(b"\n")
        assert acknowledged <= found <= acknowledged + doubtful
        assert (self.gauge("buffer_bytes"), self.gauge("held_requests")) == (0, 0)
        wait_until(lambda: not any(temporary_sizes(inbox)), what="no temporary file with content")
        refusals = self.service.metric("sftpost_batches_total", outcome="no_room")
        assert refusals == self.statuses()[429]
        assert peak_memory(self.service) < self._idle + BUFFER + ALLOWANCE
        assert '"level": "error"' not in self.service.logs


@pytest.fixture
def siege(running, relay_to, start_service):
    return lambda **settings: Siege(running, relay_to, start_service, **settings)


def test_callers_of_a_server_that_stays_frozen_are_told_to_retry(siege):
    run = siege(stallAfterSecs=15, retryForSecs=0)
    body = lines(10 * BUFFER // CALLERS)
    run.relay.freeze()
    with probing(run.service) as probes:
        run.clients.call([request(body)] * CALLERS)
        wait_until(lambda: run.statuses()[429], 60, what="a 429")
        run.assert_lands("other")
        wait_until(lambda: run.statuses()[503], 60, what="a 503")

    assert probes
    assert set(run.statuses()) == {429, 503}
    assert run.gauge("stalls_total") >= 1
    assert run.service.metric("sftpost_failures_total", destination="other") == 0
    run.assert_recovers(body.count(b"\n"))


@pytest.mark.parametrize(
    ("wrap", "size", "callers", "alike"),
    [
        pytest.param(chunked, 10 * BUFFER // CALLERS, CALLERS, False, id="of unknown length"),
        pytest.param(gzipped, 10 * BUFFER // CALLERS, CALLERS, True, id="that unpack large"),
        pytest.param(zstd, BUFFER * 3 // 4, 6, True, id="that each unpack to most of the buffer"),
        pytest.param(request, BUFFER * 3 // 4, 6, True, id="that each take most of the buffer"),
    ],
)
def test_memory_is_bounded_under_bodies(siege, wrap, size, callers, alike):
    run = siege(stallAfterSecs=120)
    body = lines(size, alike=alike)
    run.relay.freeze()
    run.clients.call([wrap(body)] * callers)
    wait_until(lambda: run.gauge("held_requests") + len(run.clients.replies) == callers, 60)
    wait_until(lambda: run.gauge("buffer_bytes") > BUFFER // 2, 60, what="a filling buffer")
    run.assert_lands("other")

    run.assert_recovers(body.count(b"\n"))
    assert 200 in run.statuses()
    assert set(run.statuses()) <= {200, 429}


def test_senders_that_trickle_are_sent_away_and_keep_nobody_out(siege):
    run = siege()
    drops = [b" "] * 120
    start = lines(40_000)
    run.clients.call([[head(10 * BUFFER // CALLERS), start, *drops]] * CALLERS, pause=1)
    run.clients.call([[head(100), *drops[:99]]] * 10, pause=1)
    run.clients.call([[head(100)]] * 10)
    run.clients.call([[head(100)[:-4], *drops]] * 10, pause=1)

    wait_until(lambda: run.gauge("held_requests") + len(run.clients.replies) >= CALLERS + 20, 60)
    run.assert_lands("partner")

    run.assert_recovers(0)
    assert run.statuses()[408] >= 30
    assert set(run.statuses()) <= {408, 429}


def test_thousands_of_small_requests_are_held_up_to_the_limit(siege):
    run = siege(stallAfterSecs=120)
    run.relay.freeze()
    for held in (5000, MAX_HELD_REQUESTS):
        run.clients.call(
            [request(lines(10 * LINE_BYTES))] * (held - int(run.gauge("held_requests")))
        )
        wait_until(lambda held=held: run.gauge("held_requests") == held, 90, what="held requests")
    assert run.clients.replies == []
    run.clients.call([request(b"{}")] * 10)
    wait_until(lambda: len(run.clients.replies) == 10, what="the refusals")
    run.assert_lands("other")

    run.assert_recovers(10)
    assert run.statuses() == {200: MAX_HELD_REQUESTS, 429: 10}


@pytest.mark.timeout(400)
def test_large_bodies_leave_room_for_the_tables_that_they_become(openssh, serve, running):
    service = serve(openssh, format="parquet", stallAfterSecs=120)
    service.post([{"id": 1}]).raise_for_status()
    allowed = memory(service) + service.metric("sftpost_buffer_limit_bytes") + ALLOWANCE
    sparse = b"".join(b'{"a":1,"k%d":"x"}\n' % n for n in range(12))
    clients = running(ConcurrentClients(service.port))
    clients.call([request(sparse * (60_000_000 // len(sparse)))] * 4)

    # Each is refused only once its table has grown to the limit on cells, or its wait has run out.
    assert {413} <= {reply.status for reply in clients.wait(300)} <= {413, 429}
    assert peak_memory(service) < allowed
