"""What is particular to reading over SFTP."""

import os
import random

import pytest

from app.errors import Cause, RemoteError
from tests.support.account import Key
from tests.support.filesystems import download
from tests.support.mock_sftp.server import MockSftp


async def test_a_wrong_host_key_is_refused(open_store, openssh, tmp_path):
    with pytest.raises(RemoteError) as caught:
        await open_store(openssh, hostKey=Key(tmp_path / "other").public).connect()
    assert caught.value.cause is Cause.HOST_KEY


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "two\nlines"], ids=ascii)
async def test_any_name_can_be_read(open_store, openssh, name):
    (openssh.directory / name).write_bytes(b"data")
    store = open_store(openssh)
    assert [entry.name for entry in await store.entries("inbox")] == [name]
    assert await download(store, f"inbox/{name}") == b"data"


async def test_a_small_file_takes_three_requests(open_store, mock_sftp):
    (mock_sftp.directory / "a").write_bytes(b"data")
    store = open_store(mock_sftp)
    (entry,) = await store.entries("/inbox")
    assert await download(store, "/inbox/a", 0, entry.size) == b"data"
    assert [call.operation for call in mock_sftp.calls] == ["list", "open", "read", "close"]


async def test_short_reads_leave_no_gap_and_nothing_past_the_end_is_asked_for(open_store, running):
    server = running(MockSftp(extensions=(), max_read=5000))
    data = random.Random(1).randbytes(100_000)
    (server.directory / "a").write_bytes(data)
    assert await download(open_store(server), "/inbox/a", 3, 90_000) == data[3:90_000]
    assert max(call.offset + call.size for call in server.calls_to("read")) == 90_000


async def test_a_failed_read_is_an_error_and_the_file_is_closed(open_store, mock_sftp):
    (mock_sftp.directory / "a").write_bytes(bytes(2**21))
    mock_sftp.fail("read", skip=2)
    with pytest.raises(RemoteError, match="reading /inbox/a"):
        await download(open_store(mock_sftp), "/inbox/a", 0, 2**21)
    assert len(mock_sftp.calls_to("close")) == 1
