"""The delivery layer by itself: a file from memory, disk or a stream in, and a result out."""

import asyncio
import hashlib
import os
import random
import tempfile
import tracemalloc

import asyncssh
import pytest
from pydantic import TypeAdapter

from app.config.destination import AnyDestination
from app.delivery.deliverer import Deliverer
from app.delivery.health import Health
from app.delivery.http import HttpUploader
from app.delivery.server.connect import open_session
from app.delivery.server.uploader import ServerUploader
from app.delivery.upload import DiskBody, FileStatus, MemoryBody, StreamBody, Upload
from app.errors import Cause, ConnectionLostError, MalformedError, NameTakenError, RemoteError
from app.metrics import DestinationMetrics, Metrics
from app.templates import FileInfo, NameOrigin
from app.threads import WorkQueue
from tests.support.files import all_files
from tests.support.programs import wait_until
from tests.support.receiver import Receiver, Response

MIB = 2**20
DATA = random.Random(1).randbytes(3 * MIB + 17)
PARTS = [DATA[start : start + 100_000] for start in range(0, len(DATA), 100_000)]


async def arriving(parts, then=None):
    for part in parts:
        await asyncio.sleep(0)
        yield part
    if then:
        raise then


@pytest.fixture
def spool():
    with tempfile.TemporaryFile() as file:
        yield file


@pytest.fixture(params=["memory", "disk", "stream"])
def body(request, spool):
    if request.param == "memory":
        return MemoryBody(PARTS)
    if request.param == "stream":
        return StreamBody(arriving(PARTS), spool)
    spool.write(DATA)
    return DiskBody(spool)


@pytest.fixture
async def deliverer_for():
    made = []

    def build(given):
        settings = TypeAdapter(AnyDestination).validate_python({"id": "partner", **given})
        health = Health("partner", DestinationMetrics(Metrics(), "partner"))
        if settings.type == "http":
            uploader = HttpUploader(settings, health, WorkQueue())
        else:
            uploader = ServerUploader(settings, health, WorkQueue(), open_session)
        made.append(Deliverer(uploader, health, parallel_files=2, retry_for_secs=30))
        made[-1].start()
        return made[-1]

    yield build
    for deliverer in made:
        await deliverer.stop()


def named(body):
    return Upload(FileInfo("in/", "a.bin", NameOrigin.CLIENT), body)


async def test_a_file_and_its_control_file_land_on_openssh(openssh, deliverer_for, body):
    lines = {"size": "{bytes}", "sum": "{sha256}"}
    deliverer = deliverer_for(openssh.settings(controlFile={"lines": lines}))

    result = await deliverer.deliver(named(body))

    assert (result.path, result.size, result.error) == ("in/a.bin", len(DATA), None)
    assert (openssh.directory / "in/a.bin").read_bytes() == DATA
    control = f"size={len(DATA)}\nsum={hashlib.sha256(DATA).hexdigest()}\n"
    assert (openssh.directory / "in/a.bin.ctl").read_text() == control


@pytest.mark.parametrize(
    ("operation", "options"), [("write", {"skip": 3}), ("rename", {"when": "after"})]
)
async def test_a_lost_connection_needs_nothing_from_the_sender(
    mock_sftp, deliverer_for, body, operation, options
):
    drop = mock_sftp.drop(operation, **options)

    result = await deliverer_for(mock_sftp.settings(inFlight=1)).deliver(named(body))

    assert (result.error, len(drop.calls)) == (None, 1)
    assert (mock_sftp.directory / "in/a.bin").read_bytes() == DATA


async def test_a_file_is_posted_again_with_the_same_key(running, deliverer_for, body):
    receiver = running(Receiver(Response(503)))

    result = await deliverer_for({"type": "http", "url": receiver.url}).deliver(named(body))

    assert (result.status, result.size, result.error) == (FileStatus.COMMITTED, len(DATA), None)
    assert [post.body == DATA for post in receiver.posts] == [True, True]
    assert receiver.header("Idempotency-Key") == ["a.bin", "a.bin"]
    assert receiver.header("X-Destination-Prefix") == ["in/", "in/"]


async def test_a_refusal_is_a_result(mock_sftp, deliverer_for):
    deliverer = deliverer_for(mock_sftp.settings())
    await deliverer.deliver(named(MemoryBody([b"first"])))
    taken = await deliverer.deliver(named(MemoryBody([b"second"])))
    mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED, times=None)
    denied = await deliverer.deliver(Upload(FileInfo("in/", "0123"), MemoryBody([b"third"])))

    assert (type(taken.error), taken.status) == (NameTakenError, FileStatus.ABSENT)
    assert (denied.error.cause, denied.status) == (Cause.PERMISSION, FileStatus.ABSENT)
    assert (deliverer.is_failing("in/"), deliverer.is_failing("other/")) == (True, False)
    assert (mock_sftp.directory / "in/a.bin").read_bytes() == b"first"


async def test_a_stream_is_uploaded_while_it_arrives(mock_sftp, deliverer_for, spool):
    async def stream():
        yield DATA
        await asyncio.to_thread(wait_until, lambda: mock_sftp.calls_to("write"))
        yield b"end"

    result = await deliverer_for(mock_sftp.settings()).deliver(named(StreamBody(stream(), spool)))

    assert result.error is None
    assert (mock_sftp.directory / "in/a.bin").read_bytes() == DATA + b"end"


@pytest.mark.parametrize("rename", [True, False])
@pytest.mark.parametrize(
    "error", [MalformedError("short"), OSError(), ConnectionLostError("lost", Cause.CONNECTION)]
)
async def test_a_stream_that_breaks_off_leaves_nothing_and_disturbs_no_other_upload(
    mock_sftp, deliverer_for, spool, error, rename
):
    deliverer = deliverer_for(mock_sftp.settings(rename=rename))
    broken = named(StreamBody(arriving(PARTS[:9], then=error), spool))
    other = Upload(FileInfo("", "other"), MemoryBody(PARTS))

    failed, landed = await asyncio.gather(*map(deliverer.deliver, (broken, other)))

    assert (failed.status, landed.error) == (FileStatus.ABSENT, None)
    assert failed.error is error or "broke off" in str(failed.error)
    assert not isinstance(failed.error, RemoteError), "it was not the partner's failure"
    assert all_files(mock_sftp.directory) == [mock_sftp.directory / "other"]
    assert {call.connection for call in mock_sftp.calls} == {1}
    assert (await deliverer.deliver(broken)).error, "the part that arrived is not a whole file"


async def test_a_local_file_that_shrinks_does_not_land(mock_sftp, deliverer_for, spool):
    spool.write(DATA)
    body = DiskBody(spool)
    spool.truncate(MIB)

    result = await deliverer_for(mock_sftp.settings()).deliver(named(body))

    assert "became shorter" in str(result.error)
    assert all_files(mock_sftp.directory) == []


async def test_memory_does_not_grow_with_a_stream(openssh, deliverer_for, spool):
    deliverer = deliverer_for(openssh.settings())
    tracemalloc.start()
    try:
        stream = arriving(bytes([n]) * MIB for n in range(96))
        result = await deliverer.deliver(named(StreamBody(stream, spool)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (result.error, (openssh.directory / "in/a.bin").stat().st_size) == (None, 96 * MIB)
    assert peak < 32 * MIB


async def test_a_closed_file_is_not_confused_with_the_next_one_that_is_opened(
    mock_sftp, deliverer_for, spool, tmp_path
):
    spool.write(b"ours")
    body = DiskBody(spool)
    with (tmp_path / "other").open("w+b") as other:
        os.write(other.fileno(), b"another tenant's")
        descriptor = spool.fileno()
        spool.close()
        os.dup2(other.fileno(), descriptor)
        result = await deliverer_for(mock_sftp.settings()).deliver(named(body))
        os.close(descriptor)

    assert "closed" in str(result.error)
    assert all_files(mock_sftp.directory) == []


async def test_without_a_rename_a_broken_stream_is_removed_before_it_is_closed(
    mock_sftp, deliverer_for, spool
):
    body = StreamBody(arriving(PARTS[:9], then=MalformedError("short")), spool)

    result = await deliverer_for(mock_sftp.settings(rename=False)).deliver(named(body))

    ending = [call.operation for call in mock_sftp.calls if call.operation in ("remove", "close")]
    assert (ending, result.status) == (["remove", "close"], FileStatus.ABSENT)


async def test_a_file_that_lands_ends_its_folders_failure(mock_sftp, deliverer_for):
    deliverer = deliverer_for(mock_sftp.settings())
    mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED)
    await deliverer.deliver(Upload(FileInfo("", "1"), MemoryBody([b"refused"])))
    with pytest.raises(RemoteError):
        deliverer.fail_fast("")

    await deliverer.deliver(Upload(FileInfo("", "2"), MemoryBody([b"taken"])))

    deliverer.fail_fast("")
    assert not deliverer.is_failing("")
