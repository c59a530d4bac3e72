"""`sftpost put`, against the real service and an SFTP server."""

import gzip
import json
import os
import pty
import random
import signal
import ssl
import subprocess
import sys
import uuid
from contextlib import suppress

import asyncssh
import pytest

from app.client.http import STEP_BYTES
from app.client.local_files import UnchangedFile
from app.errors import SftpostError
from app.units import GIB, MIB
from tests.support.files import visible_files
from tests.support.ftp_servers import write_certificate
from tests.support.memory import peak_memory
from tests.support.mock_sftp.server import MockSftp
from tests.support.programs import LOOPBACK, free_port, wait_until
from tests.support.receiver import Receiver, Response
from tests.support.service import SFTPOST, Service, product_environment, run_cli

TOKEN = "put-0123456789abcdef0123456789abcdef"
DATA = random.Random(0).randbytes(3 * STEP_BYTES + 1)
LANDED = Response(body=b'{"records": 0, "files": [{"path": "a", "records": 0}]}')


@pytest.fixture(scope="module")
def site():
    with MockSftp() as server:
        kinds = {
            "files": {"format": "file"},
            "small": {"format": "file", "maxFileBytes": "1 MiB"},
            "packed": {"format": "file", "compression": "gzip", "ifExists": "replace"},
            "records": {},
        }
        config = {
            "destinations": [{"id": id_, **server.settings(**own)} for id_, own in kinds.items()],
            "tokens": [{"name": "sender", "token": "TOKEN"}],
        }
        with Service(config, env={"TOKEN": TOKEN}) as service:
            yield server, service


class Putting:
    """Each test lands under a prefix of its own."""

    def __init__(self, server, service, folder):
        self.server, self.service, self.folder = server, service, folder
        self.prefix = f"{uuid.uuid4()}/"
        self.env = {"SFTPOST_URL": service.url, "SFTPOST_TOKEN": TOKEN, "TERM": "xterm"}

    def write(self, name, content=b"x", size=None):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.truncate(path, size or len(content))
        return name

    def __call__(self, *words, command="put", **options):
        words = [command, *words, "--prefix", self.prefix]
        return run_cli(*words, env=self.env, cwd=self.folder, **options)

    def start(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*SFTPOST, "put", *words, "--prefix", self.prefix]
        env = product_environment(self.env)
        return subprocess.Popen(command, env=env, cwd=self.folder, **pipes | options)

    def through(self, relay):
        self.env["SFTPOST_URL"] = f"http://{LOOPBACK}:{relay.port}"
        return relay

    @property
    def landed(self):
        inbox = self.server.directory / self.prefix
        return {str(path.relative_to(inbox)): path.read_bytes() for path in visible_files(inbox)}


@pytest.fixture
def put(site, tmp_path):
    return Putting(*site, tmp_path)


def test_files_and_folders_land_as_scp_would_copy_them(put):
    put.write("top/reports/2027/a b%2F?#é.bin", DATA)
    put.write("top/reports/empty", b"")
    put.write("loose/inner/b", DATA[:STEP_BYTES])

    result = put("files", "top/reports/", "loose/.", put.write("deep/c.zip"))

    assert (result.returncode, result.stderr) == (0, "")
    expected = {"c.zip": b"x", "inner/b": DATA[:STEP_BYTES], "reports/2027/a b%2F?#é.bin": DATA}
    assert put.landed == expected | {"reports/empty": b""}
    listed = [f"  {put.prefix}{path}" for path in put.landed]
    assert result.stdout.splitlines() == ["4 files landed", *listed]


def test_name_serves_a_pipe_a_redirected_file_a_file_and_a_folder(put):
    put.write("folder/.hidden", DATA)
    put.write("folder/a")

    results = [put("files", "-", "folder/a", "--name=in/piped", input="é\n" * 200_000)]
    for name, start in {"whole": 0, "rest": 5}.items():
        with (put.folder / "folder/.hidden").open("rb", buffering=0) as file:
            file.seek(start)
            results.append(put("files", "-", "--name", name, stdin=file))
    results += [put("files", "folder/.hidden", "--name=shown"), put("files", "folder", "--name=f/")]

    assert [result.returncode for result in results] == [0] * 5
    from_stdin = {"in/piped": "é\n".encode() * 200_000, "whole": DATA, "rest": DATA[5:]}
    assert put.landed == from_stdin | {"a": b"x", "shown": DATA, "f/a": b"x"}


def test_what_a_folder_holds_besides_files_is_skipped_and_listed(put):
    for name in ("d/a", "d/.DS_Store", "d/.git/config", "elsewhere/b"):
        put.write(name)
    (put.folder / "d/empty").mkdir()
    os.mkfifo(put.folder / "d/pipe")
    for name, target in {"file": "a", "folder": "../elsewhere", "loop": "."}.items():
        (put.folder / "d" / name).symlink_to(target)

    result = put("files", "d")

    assert (result.returncode, list(put.landed)) == (0, ["d/a", "d/file", "d/folder/b"])
    assert result.stdout.startswith("3 files landed, 5 skipped\n")
    assert result.stderr.splitlines() == [
        "sftpost: skipped d/.DS_Store: it is hidden",
        "sftpost: skipped d/.git: it is hidden",
        "sftpost: skipped d/empty: it is an empty folder",
        "sftpost: skipped d/loop: it leads back to a folder that holds it",
        "sftpost: skipped d/pipe: it is not a regular file",
    ]


def test_each_failure_is_listed_and_stops_no_other_file(put):
    assert put("small", put.write("taken", b"old")).returncode == 0
    for name in ("d/back\\slash", "d/line\nfeed", os.fsdecode(b"d/\xff"), "d/z", "d/taken"):
        put.write(name)
    put.write("d/large", size=2 * MIB)
    (put.folder / "d/broken").symlink_to("nowhere")

    result = put("small", "d/.", "--parallel=1")

    assert (result.returncode, put.landed) == (1, {"taken": b"old", "z": b"x"})
    assert result.stdout == f"1 file landed, 6 failed\n  {put.prefix}z\n"
    causes = ["backslash", "No such file", "control character", "not valid UTF-8"]
    causes += ["large did not land: the service answered 413", "taken did not land: "]
    for cause, line in zip(causes, result.stderr.splitlines(), strict=True):
        assert cause in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_that_is_unreadable_or_unlike_its_size_does_not_land(put):
    result = put("files", "/proc/self/mem", "/proc/self/status", put.write("a"))

    assert (result.returncode, put.landed) == (1, {"a": b"x"})
    assert "mem did not land: Input/output error" in result.stderr
    assert "status did not land: it changed" in result.stderr


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (["missing"], "missing: No such file"),
        (["d/a"], "a and d/a both need the path a"),
        (["a-b", "e/."], "a and e/./a/b both need the path a"),
        (["-"], "needs --name"),
        (["d", "--name=x"], "--name takes one PATH"),
        (["-", "--name=x/../y"], "has a folder that is"),
        (["-", "--name=x/"], "has no file name"),
        ([".hidden"], "give another with --name"),
        ([os.devnull], "not a regular file"),
    ],
)
def test_a_wrong_call_exits_2_before_anything_is_sent(put, words, fault):
    for name in ("a", "a-b", "d/a", "e/a/b", ".hidden"):
        put.write(name)

    result = put("files", "a", *words, input="")

    assert (result.returncode, put.landed) == (2, {})
    assert fault in result.stderr


def test_two_files_that_the_destination_gives_one_name_are_no_success(put):
    result = put("packed", put.write("a", b"1"), put.write("a.gz", b"2"), "--parallel=1")

    assert (result.returncode, gzip.decompress(put.landed["a.gz"])) == (1, b"2")
    assert f"a and a.gz both landed as {put.prefix}a.gz" in result.stderr


def test_the_other_kind_of_destination_names_the_other_command(put):
    names = [put.write(f"{n}.log") for n in range(20)]

    wrong_put, wrong_send = put("records", *names), put("files", names[0], command="send")

    assert (wrong_put.returncode, wrong_send.returncode) == (1, 1)
    assert (wrong_put.stderr.count("\n"), "sftpost send" in wrong_put.stderr) == (1, True)
    assert "sftpost put" in wrong_send.stderr
    assert "--url" not in wrong_put.stderr + wrong_send.stderr


def test_a_failure_that_every_file_would_meet_is_reported_once(put):
    names = [put.write(str(n)) for n in range(20)]
    nobody = put("files", *names, "--url", f"http://{LOOPBACK}:{free_port()}", "--retry-for=0")
    put.env["SFTPOST_TOKEN"] = "wrong-token"

    for result, cause in ((nobody, "check --url"), (put("files", *names), "SFTPOST_TOKEN")):
        assert (result.returncode, result.stdout) == (1, "0 files landed, 20 failed\n")
        assert [cause in line for line in result.stderr.splitlines()] == [True]


def test_an_early_refusal_ends_the_upload_and_is_shown(put, relay_to):
    relay = put.through(relay_to(put.service))

    result = put("small", put.write("a", size=8 * GIB))

    assert "a did not land: the service answered 413" in result.stderr
    assert "maxFileBytes" in result.stderr
    assert relay.sent < GIB


def test_a_file_that_changes_on_its_way_does_not_land(put, relay_to):
    relay = put.through(relay_to(put.service))
    relay.slow(MIB)

    with put.start("files", put.write("a", size=GIB), put.write("b")) as run:
        wait_until(lambda: relay.sent > 100_000)
        assert peak_memory(run) < 100 * MIB
        with (put.folder / "a").open("r+b") as file:
            file.write(b"new")
        relay.slow(None)
        _, err = run.communicate(timeout=60)

    assert (run.returncode, put.landed) == (1, {"b": b"x"})
    assert "a did not land: it changed while it was being sent" in err


@pytest.mark.parametrize("size", [len(DATA) - 1, len(DATA), len(DATA) + 1])
def test_the_last_bytes_are_withheld_after_any_change(tmp_path, size):
    (path := tmp_path / "a").write_bytes(DATA)
    os.utime(path, (0, 0))
    with path.open("rb") as file:
        steps = iter(UnchangedFile(file, lambda _: None))
        assert next(steps) + next(steps) + next(steps) == DATA[:-1]
        path.write_bytes(bytes(size))

        with pytest.raises(SftpostError, match="it changed"):
            next(steps)


def test_a_cut_in_the_body_or_before_the_response_lands_the_file_once(put, relay_to):
    relay = put.through(relay_to(put.service))
    relay.slow(len(DATA) // 4)
    rename = put.server.hold("rename", when="after", path=f"*{put.prefix}a")

    with put.start("files", put.write("a", DATA)) as run:
        wait_until(lambda: relay.sent > 10_000)
        relay.cut()
        relay.slow(None)
        rename.wait()
        relay.cut()
        rename.release()
        out, err = run.communicate(timeout=60)

    assert (run.returncode, out) == (0, f"1 file landed\n  {put.prefix}a\n"), err
    assert (put.landed, relay.connections) == ({"a": DATA}, 3)


def test_retries_keep_the_key_and_an_unconfirmed_file_gets_none(put, running, tmp_path):
    certificate, key = write_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    unconfirmed = Response(503, body=json.dumps({"cause": "unconfirmed", "detail": "ask"}).encode())
    receiver = running(Receiver(Response(429), Response(503), LANDED, unconfirmed, tls=tls))
    put.env |= {"SSL_CERT_FILE": str(certificate), "SFTPOST_URL": receiver.url}

    result = put("files", "-", put.write("b"), "--name=a", "--parallel=1", input="a" * 8 * MIB)

    assert [post.body for post in receiver.posts] == [b"a" * 8 * MIB] * 3 + [b"x"]
    first, *_, last = keys = receiver.header("Idempotency-Key")
    assert (keys.count(first), keys.count(last), result.returncode) == (3, 1, 1)
    assert "b may have landed: the service answered 503 Service Unavailable: ask" in result.stderr


def test_an_interrupt_says_which_files_have_landed(put):
    rename = put.server.hold("rename", path=f"*{put.prefix}b")

    with put.start("files", *map(put.write, "abc"), "--parallel=1") as run:
        rename.wait()
        run.send_signal(signal.SIGINT)
        out, err = run.communicate(timeout=60)
    rename.release()

    assert (run.returncode, out) == (
        1,
        f"1 file landed, 1 may have landed, 1 failed\n  {put.prefix}a\n",
    )
    assert err == "sftpost: interrupted\nsftpost: b may have landed\nsftpost: c did not land\n"


def test_an_interrupted_pipe_lands_nothing(put):
    with put.start("files", "-", "--name=a", stdin=subprocess.PIPE) as run:
        run.stdin.write("a" * MIB)  # more than a pipe holds, so `put` is reading
        run.stdin.flush()
        run.send_signal(signal.SIGINT)
        _, err = run.communicate(timeout=60)

    assert (run.returncode, err, put.landed) == (1, "sftpost: interrupted\n", {})


def test_a_folder_that_the_partner_refuses_stops_no_other_file(put):
    put.server.fail("open", asyncssh.FX_PERMISSION_DENIED, times=None, path=f"*{put.prefix}a/*")
    put.write("a/1")

    result = put("files", "a", put.write("b"), "--parallel=1", "--retry-for=0")

    assert (result.returncode, put.landed) == (1, {"b": b"x"})
    assert "a/1 did not land: the service answered 503" in result.stderr


def test_it_starts_without_the_libraries_of_the_service(put):
    put.env["PYTHONPROFILEIMPORTTIME"] = "1"

    result = put("files", put.write("a"))

    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "http.client" in loaded) == (0, True)
    assert not loaded & {"asyncio", "asyncssh", "httpx", "pyarrow", "pydantic", "rich"}


def test_a_terminal_gets_a_progress_bar(put):
    ours, theirs = pty.openpty()
    shown = b""
    with put.start("files", put.write("a", DATA), put.write("b"), stderr=theirs) as run:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(65536):
                shown += chunk
        run.communicate(timeout=60)

    assert (run.returncode, b"100%" in shown, b"2 files" in shown) == (0, True, True)
