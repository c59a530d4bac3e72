"""`sftpost send`, against the real service and an SFTP server."""

import gzip
import json
import os
import pty
import re
import select
import signal
import subprocess
import threading
import uuid
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from app.client import http as client
from tests.support.files import landed_records, visible_files
from tests.support.mock_sftp.server import MockSftp
from tests.support.programs import LOOPBACK, free_port, wait_until
from tests.support.receiver import Receiver, Response
from tests.support.service import SFTPOST, Service, ndjson, product_environment, run_cli
from tests.support.typed_files import apache_avro, arrow_parquet

TOKEN = "send-0123456789abcdef0123456789abcdef"
COLUMNS = [{"name": "n", "type": "int64", "required": True}, {"name": "note", "type": "string"}]
RECORDS = [{"n": str(n), "note": f'é, "{n}"\nmore'} for n in range(3000)]
SMALL = ("--batch-size", "16KiB")


@pytest.fixture(scope="module")
def site():
    with MockSftp() as server:
        kinds = {
            "plain": {"holdSecs": 600},
            "strict": {"columns": COLUMNS},
            "lenient": {"columns": COLUMNS, "maxErrorCount": 10},
            "named": {"filePerBatch": True, "compression": "none"},
            "nightly": {"filePerBatch": True, "fileName": "all.ndjson", "ifExists": "replace"},
        }
        config = {
            "destinations": [{"id": id_, **server.settings(**own)} for id_, own in kinds.items()],
            "tokens": [{"name": "sender", "token": "TOKEN"}],
            "maxBodyBytes": "256 KiB",
        }
        with Service(config, env={"TOKEN": TOKEN}) as service:
            yield server, service


class Sending:
    """Each test lands under a prefix of its own."""

    def __init__(self, server, service, folder):
        self.service = service
        self.folder = folder
        self.prefix = f"{uuid.uuid4()}-é/"
        self.inbox = server.directory / self.prefix
        self.env = {"SFTPOST_URL": service.url, "SFTPOST_TOKEN": TOKEN}

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def __call__(self, *words, **options):
        words = ["send", *words, "--prefix", self.prefix]
        return run_cli(*words, env=self.env, cwd=self.folder, **options)

    def start(self, *words, stderr=subprocess.PIPE):
        return subprocess.Popen(
            [*SFTPOST, "send", *words, "--prefix", self.prefix],
            env=product_environment(self.env | {"TERM": "xterm", "COLUMNS": "120"}),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    @property
    def landed(self):
        return sorted(landed_records(self.inbox), key=lambda record: int(record.get("n", 0)))


@pytest.fixture
def send(site, tmp_path):
    return Sending(*site, tmp_path)


def as_csv(records, delimiter=","):
    rows = [
        ["n", "note"],
        *([r["n"], '"{}"'.format(r["note"].replace('"', '""'))] for r in records),
    ]
    return "".join(delimiter.join(row) + "\r\n" for row in rows)


def test_files_of_every_kind_land_once(send):
    zstd = pa.compress(json.dumps(RECORDS).encode(), "zstd", asbytes=True)
    with zipfile.ZipFile(send.folder / "g.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("g.csv", as_csv(RECORDS))
    files = [
        send.write("a.ndjson", b"\xef\xbb\xbf" + ndjson(RECORDS).replace(b"\n", b"\r\n\n")),
        send.write("b.jsonl", json.dumps(RECORDS, indent=2)),
        send.write("c.json", ndjson(RECORDS).rstrip()),
        send.write("d.CSV.gz", gzip.compress(as_csv(RECORDS).encode("utf-8-sig"))),
        send.write("e.tsv", as_csv(RECORDS, "\t")),
        send.write("f.json.zst", zstd),
        "g.csv.zip",
        send.write("h.json", json.dumps({"records": RECORDS}, indent=1)),
        send.write("empty.csv", ""),
    ]

    result = send("plain", *files, "-", *SMALL, "--compress=zstd", input=ndjson(RECORDS).decode())

    assert (result.returncode, result.stdout, result.stderr) == (0, "27,000 records landed\n", "")
    assert send.landed == [record for record in RECORDS for _ in range(9)]


def test_parquet_and_avro_files_are_sent_whole(send):
    fields = [{"name": "n", "type": "string"}, {"name": "note", "type": "string"}]
    avro = apache_avro({"type": "record", "name": "Row", "fields": fields}, RECORDS)
    parquet = arrow_parquet(pa.Table.from_pylist(RECORDS))
    files = send.write("a.parquet", parquet), send.write("b.avro.gz", gzip.compress(avro))

    assert send("plain", *files, *SMALL).returncode == 0
    assert send.landed == [record for record in RECORDS for _ in range(2)]
    assert "use --format parquet" in send("plain", send.write("c.csv", parquet)).stderr
    large = send.write("d.parquet", arrow_parquet(pa.Table.from_pylist(RECORDS * 10)))
    assert "d.parquet, the whole file: the Parquet file unpacks" in send("plain", large).stderr
    huge = send.write("e.avro", avro + bytes(2**26))
    assert "cannot be cut between records, and is longer than 64 MiB" in send("plain", huge).stderr


@pytest.mark.parametrize(("charset", "delimiter"), [("utf-16", ";"), ("cp1252", "§")])
def test_csv_options_hold_for_every_batch(send, charset, delimiter):
    name = send.write("a.txt", ("Orders\r\n" + as_csv(RECORDS, delimiter)).encode(charset))
    options = ["--charset", charset, "--delimiter", delimiter, "--skip-lines=1", "--format=csv"]

    assert send("plain", name, *SMALL, *options).returncode == 0
    assert send.landed == RECORDS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("a.csv", as_csv(RECORDS, ";"), "use --delimiter semicolon"),
        ("a.csv", as_csv(RECORDS).encode("cp1252"), "use --charset windows-1252"),
        ("a.txt", "one\ntwo\n".encode("utf-16"), "use --charset utf-16"),
        ("a.json", '[{"n": 1},\n{"n": }]', "a.json: record 2: malformed JSON"),
        ("a.ndjson", '{"n": 1}\r{"n": 2}\n', "a.ndjson, line 1: malformed JSON"),
        ("a.ndjson", gzip.compress(b"{}"), "--unpack gzip"),
        ("a.ndjson.gz", gzip.compress(b"{}\n" * 99)[:-9], "cut off"),
    ],
    ids=["delimiter", "charset", "utf-16", "array", "CR and LF", "packed", "cut off"],
)
def test_a_misread_file_lands_nothing_and_names_the_remedy(send, name, content, remedy):
    result = send("plain", send.write(name, content), *SMALL)

    assert result.returncode == 1
    assert remedy in result.stderr
    assert f"{name}: nothing landed" in result.stderr
    assert send.landed == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "spell", "place"),
    [
        ("a.ndjson", lambda records: ndjson(records).replace(b"\n", b"\n\n"), "line 4001"),
        ("a.csv", as_csv, "line 4002"),
        ("a.json", lambda records: json.dumps(records, indent=1), "record 2001"),
    ],
)
def test_a_refused_record_is_located_and_the_rest_can_follow(send, name, spell, place):
    send.write(name, spell([*RECORDS[:2000], RECORDS[2000] | {"n": "x"}, *RECORDS[2001:]]))

    refused = send("strict", name, *SMALL)

    assert refused.returncode == 1
    assert f"sftpost: {name}, {place}, field 'n': " in refused.stderr
    assert refused.stdout.startswith(f"{len(send.landed):,} records landed")
    rest = re.search(r"--only (\S+)", refused.stderr)[1]
    assert send("strict", send.write(name, spell(RECORDS)), "--only", rest).returncode == 0
    assert [int(record["n"]) for record in send.landed] == list(range(3000))


def test_rejected_records_are_listed_by_line(send):
    rows = ["n,note", *(f"{n},a" for n in range(2, 9000))]
    rows[4], rows[8000] = "x,a", "1,2,3"

    result = send("lenient", send.write("a.csv", "\n".join(rows)), *SMALL)

    assert result.returncode == 0
    assert result.stdout.startswith("8,996 records landed, 2 rejected")
    first, second = result.stderr.splitlines()
    assert first.startswith("sftpost: rejected a.csv, line 5, field 'n': ")
    assert set(re.findall(r"line (\d+)", second)) == {"8001"}


def test_a_batch_that_is_too_large_is_split_down_to_the_record_at_fault(send):
    records = [{"n": n, "note": "x" * 500} for n in range(3000)]
    send.write("a.ndjson", ndjson([*records, {"note": "x" * 300_000}]))

    result = send("plain", "a.ndjson")

    assert result.returncode == 1
    assert "a.ndjson, line 3001: " in result.stderr
    assert "lines 1-3000 landed" in result.stderr
    assert send.landed == records


def test_a_413_that_is_not_about_size_leaves_the_other_batches_large(send, running):
    def answer(post):
        lines = post.body.split()
        if {b"0000000", b"0000001"} <= set(lines):
            return Response(413)
        return Response(body=b'{"records": %d}' % len(lines))

    receiver = running(Receiver(usual=answer))
    name = send.write("a.log", "".join(f"{n:07}\n" for n in range(20_480)))

    result = send("plain", name, "--url", receiver.url, *SMALL)

    assert (result.returncode, result.stdout) == (0, "20,480 records landed\n")
    assert len(receiver.posts) < 50


def test_later_batches_are_cut_to_the_size_that_landed(send, running):
    def answer(post):
        return Response(413) if len(post.body) > 5000 else Response(body=b'{"records": 512}')

    receiver = running(Receiver(usual=answer))

    result = send("plain", send.write("a.log", "1234567\n" * 20_480), "--url", receiver.url, *SMALL)

    sizes = Counter(len(post.body) for post in receiver.posts)
    assert (result.returncode, sizes[4096]) == (0, 40)
    assert sizes[16384] <= 2  # the second is cut while the first is on its way


def test_a_connection_closed_while_idle_puts_no_batch_in_doubt(running, relay_to):
    receiver = running(Receiver())
    relay = relay_to(receiver)
    url = urlsplit(f"http://{LOOPBACK}:{relay.port}")
    with closing(client.ServiceClient(url, "destinations/plain", {}, 60, 0, "none")) as service:
        service.send(client.ServiceRequest({}, [b"a"]))
        service._idle.put(idle := service._idle.get())
        relay.cut()
        wait_until(lambda: select.select([idle.sock], [], [], 0)[0])

        reply = service.send(request := client.ServiceRequest({}, [b"b"]))

    assert (reply.status, request.may_have_landed) == (200, False)


def test_abort_ends_a_post_that_awaits_its_response(running):
    release = threading.Event()
    receiver = running(Receiver(usual=lambda post: release.wait(60) and Response(None)))
    service = client.ServiceClient(
        urlsplit(receiver.url), "destinations/plain", {}, 600, None, "none"
    )
    with closing(service), ThreadPoolExecutor() as pool:
        post = pool.submit(service.send, request := client.ServiceRequest({}, [b"a"]))
        wait_until(lambda: request.may_have_landed)

        service.abort()

        error = post.exception(timeout=30)
        release.set()
    assert (str(error), request.may_have_landed) == ("interrupted", True)


def test_only_is_refused_for_a_file_that_is_sent_whole(send):
    name = send.write("a.json", json.dumps({"records": RECORDS[:5]}, indent=1))

    result = send("plain", name, "--only", "3-10")

    assert (result.returncode, send.landed) == (1, [])
    assert "a.json: the file is sent whole, so --only" in result.stderr


def test_a_ragged_row_that_starts_a_later_batch_is_not_taken_for_the_header(send):
    result = send("plain", send.write("a.csv", "n,v\n1,a\n2,b\n3,c,x\n4,d\n"), "--only", "4-")

    assert "a.csv, line 4 has 3 cells, not 2" in result.stderr
    assert "--skip-lines" not in result.stderr


def test_dropped_connections_lose_and_repeat_nothing(send, relay_to):
    records = [{"n": n, "note": "x" * 100} for n in range(20_000)]
    relay = relay_to(send.service)
    relay.delay(0.05)
    send.env["SFTPOST_URL"] = f"http://{LOOPBACK}:{relay.port}"

    with send.start("plain", send.write("a.ndjson", ndjson(records)), "--batch-size=64KiB") as run:
        for size in (200_000, 700_000, 1_200_000, 1_700_000):
            wait_until(lambda size=size: relay.sent > size)
            relay.cut()
        out, err = run.communicate(timeout=120)

    assert (run.returncode, out) == (0, "20,000 records landed\n")
    assert "retrying" in err
    assert send.landed == records


def test_429_and_503_are_retried_with_the_same_key(send, running):
    left = json.dumps({"landed": [{"path": "a", "records": 2}]}).encode()
    busy = [
        Response(429, {"Retry-After": 1}),
        Response(503, body=left),
        Response(body=b'{"records": 3}'),
    ]
    receiver = running(Receiver(*busy))

    name = send.write("a.log", "a\nb\nc\n")
    result = send("plain", name, "--url", receiver.url, "--wait=2.5", "--record-type=order")

    assert result.returncode == 0
    assert "2 records that may be there twice" in result.stderr
    assert len(set(receiver.header("Idempotency-Key"))) == 1
    assert receiver.posts[1].time - receiver.posts[0].time > 0.95
    assert receiver.header("Prefer") == ["wait=2.5"] * 3
    assert receiver.header("X-Record-Type") == ["order"] * 3


@pytest.mark.parametrize(
    "say", [Response(body=b"<h1>Welcome</h1>"), Response(308, {"Location": "/"})]
)
def test_another_servers_answer_is_not_taken_for_a_landing(send, running, say):
    receiver = running(Receiver(say))

    result = send("plain", send.write("a.log", "a\n"), "--url", receiver.url)

    assert (result.returncode, len(receiver.posts)) == (1, 1)
    assert "check --url" in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGQUIT])
def test_an_interrupt_says_what_is_in_doubt(send, running, stop):
    receiver = running(Receiver(usual=lambda post: Response(None)))

    with send.start("plain", send.write("a.log", "a\nb\n"), "--url", receiver.url) as run:
        wait_until(lambda: len(receiver.posts) > 1)  # by then it has said that it is retrying
        run.send_signal(stop)
        _, err = run.communicate(timeout=60)

    assert run.returncode == 1
    assert "interrupted\nsftpost: a.log: lines 1-2 may have landed\n" in err


def test_a_signal_after_the_last_batch_does_not_make_it_a_failure(send):
    with send.start("plain", send.write("a.log", "a\n")) as run:
        assert run.stdout.readline() == "1 record landed\n"
        run.send_signal(signal.SIGTERM)
        run.communicate(timeout=60)

    assert run.returncode == 0


def test_file_name_makes_one_file_of_each_input_and_replaces_none(send):
    files = [send.write(name, ndjson(RECORDS)) for name in ("a.ndjson", "b.ndjson")]

    first = send("named", *files, "--file-name", "PAY_{name}", *SMALL)
    again = send("named", files[0], "--file-name", "PAY_{name}")

    assert first.returncode == 0
    assert f"{send.prefix}PAY_b.ndjson" in first.stdout
    assert [path.name for path in visible_files(send.inbox)] == ["PAY_a.ndjson", "PAY_b.ndjson"]
    assert len(send.landed) == 6000
    assert (again.returncode, "exists" in again.stderr) == (1, True)


def test_a_file_is_not_split_if_its_parts_would_get_one_name(send):
    name = send.write("a.ndjson", ndjson(RECORDS))
    assert send("nightly", name, *SMALL, "--compress=gzip").returncode == 0
    assert send.landed == RECORDS

    too_large = send("nightly", send.write("b.ndjson", ndjson(RECORDS * 3)))
    assert (too_large.returncode, too_large.stdout) == (1, "0 records landed\n")
    assert "remove --only" in send("nightly", name, "--only=5-").stderr
    assert send.landed == RECORDS


def test_inputs_that_replace_one_another_are_a_failure(send):
    files = [send.write(name, ndjson(RECORDS[:1])) for name in ("a.ndjson", "b.ndjson")]
    result = send("nightly", *files, "--parallel=1")
    assert result.returncode == 1
    assert "a.ndjson and b.ndjson both landed as" in result.stderr


def test_a_terminal_gets_a_progress_bar(send):
    ours, theirs = pty.openpty()
    shown = b""
    with send.start("plain", send.write("a.ndjson", ndjson(RECORDS)), stderr=theirs) as run:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(65536):
                shown += chunk
        run.communicate(timeout=60)

    assert run.returncode == 0
    assert b"100%" in shown
    assert b"3,000 records" in shown


def test_failures_exit_1_with_their_cause(send):
    name = send.write("a.log", "a\n")
    unknown = send("nowhere", name)
    nobody = send("plain", name, "--url", f"http://{LOOPBACK}:{free_port()}", "--retry-for=0.3")
    send.env["SFTPOST_TOKEN"] = "wrong-token"
    unsigned = send("plain", name)

    assert [result.returncode for result in (unknown, nobody, unsigned)] == [1, 1, 1]
    assert "404" in unknown.stderr
    assert "Connection refused; check --url\nsftpost: a.log: nothing landed" in nobody.stderr
    assert "SFTPOST_TOKEN" in unsigned.stderr
    assert "wrong-token" not in unsigned.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (["missing.csv"], "No such file"),
        (["b.dat"], "use --format"),
        (["--no-header"], "options for CSV"),
        (["--charset=martian"], "not known"),
        (["--batch-size=lots"], "must be a size"),
        (["--only=9-2"], "must be ranges"),
        (["a.log", "--file-name=x"], "put {name} in it"),
        (["--url=http://me:secret@example.com"], "no user name or password"),
    ],
)
def test_a_wrong_call_exits_2_before_anything_is_sent(send, words, fault):
    send.write("b.dat", "a\n")

    result = send("plain", send.write("a.log", "a\n"), *words)

    assert (result.returncode, send.landed) == (2, [])
    assert fault in result.stderr
    assert "secret" not in result.stderr
