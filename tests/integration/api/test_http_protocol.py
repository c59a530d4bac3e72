"""The HTTP connection itself, spoken to over a plain socket."""

import gzip
import http.client
import json
import socket
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from app.units import MIB
from tests.support.files import landed_records, read_records
from tests.support.memory import memory, peak_memory
from tests.support.mock_sftp.server import MockSftp
from tests.support.programs import LOOPBACK, wait_until
from tests.support.raw_http import head
from tests.support.service import Service, ndjson

RECORD = b'{"id":1}\n'
CHUNKED = b"Transfer-Encoding: chunked"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def service():
    with MockSftp() as server:
        destination = {"id": "partner", **server.settings(holdSecs=0)}
        with Service({"destinations": [destination], "maxBodyBytes": MIB}) as service:
            service.inbox = server.directory
            yield service
            assert '"level": "error"' not in service.logs


@pytest.fixture
def wire(service):
    with (
        socket.create_connection((LOOPBACK, service.port), timeout=60) as connection,
        connection.makefile("rb") as answers,
    ):
        yield Wire(connection, answers)


class Wire:
    def __init__(self, connection, answers):
        self.send = connection.sendall
        self.answers = answers

    def head(self):
        return int(self.answers.readline().split()[1]), http.client.parse_headers(self.answers)

    def answer(self):
        status, headers = self.head()
        return status, json.loads(self.answers.read(int(headers["content-length"])))

    def status(self):
        return self.answer()[0]


def test_a_caller_that_asks_first_is_told_to_continue(wire):
    wire.send(head(len(RECORD), Expect="100-continue"))
    assert wire.head()[0] == 100
    wire.send(RECORD)
    assert wire.status() == 200
    wire.send(HEALTH)
    assert wire.status() == 200


def test_a_refusal_in_place_of_continue_ends_the_connection(wire):
    wire.send(head(500, "unknown", Expect="100-continue"))
    status, headers = wire.head()
    assert (status, headers["connection"]) == (404, "close")
    assert json.loads(wire.answers.read())["status"] == 404


def test_a_caller_without_keep_alive_that_sends_all_before_it_reads_gets_its_refusal(wire):
    body = RECORD * (2 * MIB)
    wire.send(head(len(body), Connection="close") + body)
    assert wire.status() == 413
    assert wire.answers.read() == b""


def test_a_trailer_is_not_a_header(wire):
    trailer = b"X-Destination-Prefix: trailer/\r\n"
    wire.send(head(None) + b"%x\r\n%b\r\n0\r\n%b\r\n" % (len(RECORD), RECORD, trailer))
    assert not wire.answer()[1]["files"][0]["path"].startswith("trailer/")


def test_a_body_longer_than_declared_is_refused_and_does_not_land(service, wire):
    landed = service.metric("sftpost_records_landed_total")
    wire.send(head(len(RECORD)) + RECORD * 2)
    assert wire.status() == 400
    service.post(RECORD * 3).raise_for_status()
    assert service.metric("sftpost_records_landed_total") == landed + 3


@pytest.mark.slow
def test_a_caller_that_never_waits_for_answers_does_not_fill_the_memory(mock_sftp, serve):
    service = serve(mock_sftp, holdSecs=0)
    service.post(RECORD).raise_for_status()
    idle = memory(service)

    def flood():
        with suppress(OSError):
            connection.sendall((head(len(RECORD)) + RECORD) * 100_000)

    with (
        socket.create_connection((LOOPBACK, service.port), timeout=60) as connection,
        connection.makefile("rb") as answers,
    ):
        sender = threading.Thread(target=flood)
        sender.start()
        wire = Wire(connection, answers)
        statuses = {wire.status() for _ in range(100)}
        connection.shutdown(socket.SHUT_RDWR)
        sender.join()
    wait_until(lambda: not service.metric("sftpost_held_requests"))

    assert statuses == {200}
    assert peak_memory(service) < idle + 32 * MIB
    assert '"level": "error"' not in service.logs


def test_a_declared_size_past_the_limit_is_refused_before_the_body_is_sent(wire):
    wire.send(head(MIB + 1, Expect="100-continue"))
    status, problem = wire.answer()
    assert status == 413
    assert "maxBodyBytes" in problem["detail"]


@pytest.mark.parametrize("framing", ["declared", "chunked"])
def test_a_caller_that_sends_all_before_it_reads_gets_its_refusal(wire, framing):
    body = RECORD * (2 * MIB)
    if framing == "declared":
        wire.send(head(len(body)) + body)
    else:
        wire.send(head(None) + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
    assert wire.status() == 413
    wire.send(HEALTH)
    assert wire.status() == 200


def test_an_offer_of_http2_is_declined_and_the_body_is_read(wire):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAE"}
    for _ in range(2):
        wire.send(head(len(RECORD), **offer) + RECORD)
        status, answer = wire.answer()
        assert (status, answer["records"]) == (200, 1)


def test_requests_sent_without_waiting_are_answered_in_order(wire):
    wire.send(b"".join(head(len(RECORD) * n) + RECORD * n for n in (3, 1, 2)))
    assert [wire.answer()[1]["records"] for _ in range(3)] == [3, 1, 2]


def test_an_answer_without_a_body_arrives(wire):
    wire.send(HEALTH.replace(b"GET /healthz", b"HEAD /openapi.json"))
    assert wire.head()[0] == 200


def test_a_caller_that_wants_the_connection_closed_gets_its_answer_first(wire):
    wire.send(head(len(RECORD), Connection="close") + RECORD)
    assert wire.status() == 200
    assert wire.answers.read() == b""


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(b"\x16\x03\x01\x02\x00", 400, id="TLS"),
        pytest.param(head("ten"), 400, id="a length that is no number"),
        pytest.param(head(None) + b"zz\r\n", 400, id="a broken chunk"),
        pytest.param(head(0, X_Long="x" * 2**16)[: 2**16], 431, id="long headers"),
    ],
)
def test_what_is_not_http_gets_a_problem_and_is_closed(wire, sent, status):
    wire.send(sent)
    assert wire.answer()[1]["status"] == status
    assert wire.answers.read() == b""


@pytest.mark.parametrize(
    "content_type",
    ["text/plain; a*=1; a*0=2", "text/plain; charset*=x'y'%ff", "text/plain; charset=", ";", "é"],
)
def test_an_odd_content_type_is_not_blamed_on_the_service(service, content_type):
    assert service.post(b"line", content_type=content_type).status_code in (200, 415)


def test_a_body_that_is_cut_short_lands_nothing_and_frees_its_room(service):
    landed = service.metric("sftpost_records_landed_total")
    with socket.create_connection((LOOPBACK, service.port)) as connection:
        connection.sendall(head(MIB) + RECORD * 10_000)
        wait_until(lambda: service.metric("sftpost_buffer_bytes"))
    wait_until(lambda: not service.metric("sftpost_held_requests"))

    assert service.metric("sftpost_buffer_bytes") == 0
    assert service.metric("sftpost_records_landed_total") == landed


@pytest.mark.parametrize("records", [1, 50_000])
def test_a_resend_after_a_hang_up_joins_the_first_attempt(openssh, serve, records):
    service = serve(openssh, holdSecs=600, prefix="")
    body = RECORD * records
    with socket.create_connection((LOOPBACK, service.port)) as connection:
        connection.sendall(head(len(body)) + body)
        wait_until(lambda: service.metric("sftpost_open_files"))
    wait_until(lambda: not service.metric("sftpost_held_requests"))

    held = service.metric("sftpost_buffer_bytes")
    with (
        socket.create_connection((LOOPBACK, service.port), timeout=60) as connection,
        connection.makefile("rb") as answers,
    ):
        connection.sendall(head(len(body)) + body[:-1])
        wait_until(lambda: service.metric("sftpost_buffer_bytes") > held)
        connection.sendall(body[-1:])
        wait_until(lambda: service.metric("sftpost_buffer_bytes") == held)
        service.terminate(wait=False)  # which ends the first attempt's hold
        assert Wire(connection, answers).answer()[1]["records"] == records
    assert len(landed_records(openssh.directory)) == records


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_callers_that_time_out_while_the_buffer_is_full_leave_no_copies(mock_sftp, serve, size):
    service = serve(mock_sftp, bufferBytes=4 * MIB, compression="none", stallAfterSecs=120)
    write, body = mock_sftp.hold("write"), ndjson([{"retried": "x" * size}])

    def time_out(expected):
        with socket.create_connection((LOOPBACK, service.port)) as connection:
            connection.sendall(head(len(body)) + body)
            wait_until(lambda: service.metric("sftpost_held_requests") == expected)

    with ThreadPoolExecutor(5) as threads:
        filling = threads.submit(service.post, [{"filling": "x" * (4 * MIB - 300)}])
        write.wait()
        for expected in (2, 3, 4):
            time_out(expected)
        last = threads.submit(service.post, body)
        wait_until(lambda: service.metric("sftpost_held_requests") == 5)
        write.release()
        assert filling.result().status_code == last.result().status_code == 200
    wait_until(lambda: not service.metric("sftpost_held_requests"))
    assert sum("retried" in record for record in landed_records(mock_sftp.directory)) == 1


def test_a_post_without_a_length_is_not_an_empty_batch(wire):
    wire.send(b"POST /v1/destinations/partner/batches HTTP/1.1\r\nHost: x\r\n\r\n")
    status, problem = wire.answer()
    assert (status, problem["cause"]) == (411, "length_required")


def post_chunked(wire, body, *lines):
    start = b"POST /v1/destinations/partner/batches HTTP/1.1\r\nContent-Type: text/plain\r\n"
    headers = b"".join(line + b"\r\n" for line in lines)
    wire.send(b"%b%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (start, headers, len(body), body))
    return wire.answer()


@pytest.mark.parametrize(
    ("lines", "steps"),
    [
        ([b"Transfer-Encoding: gzip, chunked"], [gzip]),
        ([b"Transfer-Encoding: GZIP", b"Transfer-Encoding: chunked"], [gzip]),
        ([b"Transfer-Encoding: gzip,chunked", b"Content-Encoding: deflate"], [zlib, gzip]),
        ([CHUNKED, b"Content-Encoding: gzip", b"Content-Encoding: identity"], [gzip]),
        ([CHUNKED, b"Content-Encoding: gzip, deflate"], [gzip, zlib]),
    ],
)
def test_every_coding_that_the_headers_name_is_undone(service, wire, lines, steps):
    body = b"one\ntwo\n"
    for step in steps:
        body = step.compress(body)
    (file,) = post_chunked(wire, body, *lines)[1]["files"]
    assert read_records(service.inbox / file["path"]) == [{"_raw": "one"}, {"_raw": "two"}]


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        ([b"Transfer-Encoding: compress, chunked"], 415, "Transfer-Encoding 'compress'"),
        ([CHUNKED, b"Content-Encoding: gzip, gzip, gzip"], 415, "more than 2 times"),
        ([CHUNKED, b"Content-Type: text/csv"], 400, "Content-Type is given twice"),
        ([CHUNKED, b"X-Destination-Prefix: a", b"X-Destination-Prefix: b"], 400, "given twice"),
    ],
)
def test_headers_that_cannot_all_be_obeyed_are_refused(wire, lines, status, words):
    answered, problem = post_chunked(wire, b"one\n", *lines)
    assert answered == status
    assert words in problem["detail"]
