"""The delivery layer by itself: a file from memory or the spool in, and a result out."""

import asyncio
import hashlib
import random

import asyncssh
import pytest
from pydantic import TypeAdapter

from app.config.destination import AnyDestination
from app.delivery.deliverer import Deliverer
from app.delivery.health import Health
from app.delivery.http import HttpUploader
from app.delivery.server.connect import open_session
from app.delivery.server.uploader import ServerUploader
from app.delivery.spool import Spool, SpooledBody
from app.delivery.upload import FileStatus, MemoryBody, Upload
from app.errors import Cause, NameTakenError, RemoteError
from app.journal.destination import DestinationJournal
from app.metrics import DestinationMetrics, Metrics
from app.templates import FileInfo, NameOrigin
from app.threads import WorkQueue
from tests.support.files import all_files
from tests.support.journals import journal_in_memory
from tests.support.receiver import Receiver, Response

MIB = 2**20
DATA = random.Random(1).randbytes(3 * MIB + 17)
PARTS = [DATA[start : start + 100_000] for start in range(0, len(DATA), 100_000)]


def spooled(parts):
    body = SpooledBody(Spool(None, 2**30), asyncio.to_thread)
    for part in parts:
        body.append(part)
    body.complete(hashlib.sha256(b"".join(parts)).hexdigest())
    return body


@pytest.fixture(params=["memory", "spool"])
async def body(request):
    if request.param == "memory":
        yield MemoryBody(PARTS)
    else:
        yield (made := spooled(PARTS))
        await made.close()


@pytest.fixture
async def journal():
    async with journal_in_memory() as journal:
        yield DestinationJournal(journal, "partner", ())


@pytest.fixture
async def deliverer_for(journal):
    made = []

    def build(given):
        settings = TypeAdapter(AnyDestination).validate_python({"id": "partner", **given})
        health = Health("partner", DestinationMetrics(Metrics(), "partner"))
        if settings.type == "http":
            uploader = HttpUploader(settings, health, WorkQueue())
        else:
            uploader = ServerUploader(settings, health, journal, open_session)
        made.append(Deliverer(uploader, health, journal, parallel_files=2, retry_for_secs=30))
        made[-1].start()
        return made[-1]

    yield build
    for deliverer in made:
        await deliverer.stop()


def deliver(deliverer, body, file=None):
    file = file or FileInfo("in/", "a.bin", NameOrigin.CLIENT)
    return deliverer.deliver(Upload(file, body, deliverer.journal.new_intent()))


async def test_a_file_and_its_control_file_land_on_openssh(openssh, deliverer_for, body):
    lines = {"size": "{bytes}", "sum": "{sha256}"}
    deliverer = deliverer_for(openssh.settings(controlFile={"lines": lines}))

    result = await deliver(deliverer, body)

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

    result = await deliver(deliverer_for(mock_sftp.settings(inFlight=1)), body)

    assert (result.error, len(drop.calls)) == (None, 1)
    assert (mock_sftp.directory / "in/a.bin").read_bytes() == DATA


async def test_a_file_is_posted_again_with_the_same_key(running, deliverer_for, body):
    receiver = running(Receiver(Response(503)))

    result = await deliver(deliverer_for({"type": "http", "url": receiver.url}), body)

    assert (result.status, result.size, result.error) == (FileStatus.COMMITTED, len(DATA), None)
    assert [post.body == DATA for post in receiver.posts] == [True, True]
    assert receiver.header("Idempotency-Key") == ["a.bin", "a.bin"]
    assert receiver.header("X-Destination-Prefix") == ["in/", "in/"]


async def test_a_refusal_is_a_result(mock_sftp, deliverer_for):
    deliverer = deliverer_for(mock_sftp.settings())
    await deliver(deliverer, MemoryBody([b"first"]))
    taken = await deliver(deliverer, MemoryBody([b"second"]))
    mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED, times=None)
    denied = await deliver(deliverer, MemoryBody([b"third"]), FileInfo("in/", "0123"))

    assert (type(taken.error), taken.status) == (NameTakenError, FileStatus.ABSENT)
    assert (denied.error.cause, denied.status) == (Cause.PERMISSION, FileStatus.ABSENT)
    assert (deliverer.is_failing("in/"), deliverer.is_failing("other/")) == (True, False)
    assert (mock_sftp.directory / "in/a.bin").read_bytes() == b"first"


async def test_a_copy_that_is_closed_does_not_land(mock_sftp, deliverer_for):
    body = spooled(PARTS)
    await body.close()

    result = await deliver(deliverer_for(mock_sftp.settings()), body)

    assert "closed" in str(result.error)
    assert all_files(mock_sftp.directory) == []


async def test_without_a_rename_an_unreadable_file_is_removed_before_it_is_closed(
    mock_sftp, deliverer_for
):
    body = spooled(PARTS)
    body._file.truncate(MIB)

    result = await deliver(deliverer_for(mock_sftp.settings(rename=False)), body)
    await body.close()

    assert "became shorter" in str(result.error)
    ending = [call.operation for call in mock_sftp.calls if call.operation in ("remove", "close")]
    assert (ending, result.status) == (["remove", "close"], FileStatus.ABSENT)


async def test_a_file_that_lands_ends_its_folders_failure(mock_sftp, deliverer_for):
    deliverer = deliverer_for(mock_sftp.settings())
    mock_sftp.fail("open", asyncssh.FX_PERMISSION_DENIED)
    await deliver(deliverer, MemoryBody([b"refused"]), FileInfo("", "1"))
    with pytest.raises(RemoteError):
        deliverer.fail_fast("")

    await deliver(deliverer, MemoryBody([b"taken"]), FileInfo("", "2"))

    deliverer.fail_fast("")
    assert not deliverer.is_failing("")
