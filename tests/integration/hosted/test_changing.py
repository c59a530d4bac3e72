"""Uploads to a name that is taken, without truncating its file first, as `scp` makes them."""

import errno

import pytest
from asyncssh import FXF_CREAT, FXF_WRITE, SFTPFailure

from app.remote.hosted.index import AccountIndex
from tests.integration.hosted.test_uploads import AFTER_READ, break_off
from tests.integration.sources.rig import until
from tests.support.hosted import lines, put

IN_PLACE = FXF_WRITE | FXF_CREAT


@AFTER_READ
async def test_the_source_may_take_the_earlier_file_between_open_and_write(rig, action):
    await rig.start(afterRead=action, mode="once")
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1))
        async with sftp.open("a", IN_PLACE, encoding=None) as file:
            assert await rig.settle() == [1]
            await file.write(lines(2))
        assert await rig.settle() == [1, 2]
        if isinstance(action, dict):
            assert len(await sftp.listdir("done")) == 2


async def test_a_file_that_the_partner_renames_between_open_and_write_has_its_new_name(rig):
    await rig.start()
    async with rig.session() as sftp:
        await put(sftp, "a.tmp", lines(1))
        async with sftp.open("a.tmp", IN_PLACE, encoding=None) as file:
            await sftp.rename("a.tmp", "b.tmp")
            await file.write(lines(2))
        await sftp.rename("b.tmp", "b")
    assert await rig.settle() == [2]


async def test_a_replaced_file_counts_against_the_quota_while_an_upload_holds_it_open(rig):
    await rig.start(quotaBytes=2000)
    async with rig.session() as sftp:
        await put(sftp, "a.tmp", lines(1) * 200)
        async with sftp.open("a.tmp", IN_PLACE, encoding=None) as file:
            await file.write(lines(2))
            with pytest.raises(SFTPFailure, match="at most 2000 bytes"):
                await put(sftp, "b.tmp", lines(3) * 200)
        await sftp.rename("a.tmp", "a")
    assert await rig.settle() == [2] + [1] * 199
    assert rig.store.used_bytes == 1600


async def test_an_empty_file_replaces_an_upload_that_broke_off(rig):
    await rig.start()
    await break_off(rig, "a", lines(1))
    async with rig.session() as sftp, sftp.open("a", IN_PLACE) as file:
        await file.truncate(0)
    assert rig.store.file_at("a").complete
    assert (await rig.settle(), rig.store.used_bytes) == ([], 0)


async def test_a_crash_while_an_upload_starts_over_leaves_nothing_to_resume(rig):
    """The new bytes are not synced, so after a power cut the file may hold anything."""
    await rig.start()
    await break_off(rig, "a", lines(1))
    async with rig.session() as sftp, sftp.open("a", IN_PLACE, encoding=None) as file:
        await file.write(lines(2, 3))
        assert [file.size for file in rig.store.index.peek().put] == [0]
    assert (await rig.settle(), rig.store.used_bytes) == ([2, 3], len(lines(2, 3)))


async def test_an_upload_that_is_lost_to_a_full_disk_leaves_the_index_usable(rig, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await rig.start()
    async with rig.session() as sftp:
        await sftp.mkdir("folder")
        await break_off(rig, "folder/a", lines(1))
        with monkeypatch.context() as patch:
            patch.setattr(AccountIndex, "write", fail)
            with pytest.raises(SFTPFailure, match="No space"):
                async with sftp.open("folder/a", "ab") as file:
                    await file.write(lines(2))
        await until(lambda: not rig.store.open_uploads)
        await sftp.rmdir("folder")
    await rig.start()
    assert not rig.store.files
