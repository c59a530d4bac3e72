"""No path, link, rename or request takes an account outside its folder."""

import random

import asyncssh
import pytest
from asyncssh import FX_FAILURE, FX_NO_SUCH_FILE, FX_OK, FX_OP_UNSUPPORTED, FX_PERMISSION_DENIED
from asyncssh.packet import String, UInt32, UInt64

from tests.support.hosted import RawSftp, lines, put
from tests.support.programs import LOOPBACK

NO_ATTRIBUTES, NO_SIZE = UInt32(0), UInt32(1) + UInt64(0)
WRITE = UInt32(asyncssh.FXF_WRITE | asyncssh.FXF_CREAT | asyncssh.FXF_TRUNC)
SECRET = b"not for acme"
OTHER = {"id": "other", "username": "other", "home": "/up/other"}


def requests_for(path, own=b"/up/acme/own.tmp"):
    """Every request that takes a path, with `path` in each position."""
    path, own = String(path), String(own)
    yield "OPEN", path, UInt32(asyncssh.FXF_READ), NO_ATTRIBUTES
    yield "OPEN", path, WRITE, NO_ATTRIBUTES
    yield "MKDIR", path, NO_ATTRIBUTES
    for kind in "SETSTAT", b"lsetstat@openssh.com":
        yield kind, path, NO_SIZE
    for kind in "RENAME", b"posix-rename@openssh.com":
        yield kind, path, own
        yield kind, own, path
    for kind in "STAT", "LSTAT", "OPENDIR", "REMOVE", "RMDIR":
        yield kind, path


def contents(folder, but):
    paths = (path for path in folder.rglob("*") if not path.is_relative_to(but))
    return {p: p.is_file() and p.read_bytes() for p in paths if "sqlite" not in p.name}


@pytest.fixture
async def two_accounts(rig):
    await rig.start(OTHER, home="/up/acme", paths=["*.none"])
    (rig.folder / "secret").write_bytes(SECRET)
    async with rig.session(username="other") as sftp:
        await put(sftp, "secret.tmp", SECRET)
    async with rig.session() as sftp:
        await put(sftp, "own.tmp", b"own")
    before = contents(rig.folder, but=rig.store.index.folder)
    yield rig
    assert contents(rig.folder, but=rig.store.index.folder) == before
    stored = (rig.store.index.folder / "files").iterdir()
    assert all(path.name.isdecimal() and not path.is_symlink() for path in stored)
    async with rig.session(username="other") as sftp:
        assert await sftp.listdir() == ["secret.tmp"]


async def test_every_request_for_a_path_outside_home_gets_the_same_refusal(two_accounts):
    rig = two_accounts
    outside = [b"../other/secret.tmp", b"/up/other", b"/up/nobody", b"/up/acme2", b"a/../../x"]
    outside += [bytes(rig.folder / "secret"), b"../" * 40 + bytes(rig.folder / "secret")]
    outside += [b"~/../other", b"//up//other/.", b"/up/acme\0/x", b"/up/acme\\..\\other"]
    async with rig.connect() as connection:
        raw = await RawSftp.open(connection)
        responses = {await raw.request(*r) for path in outside for r in requests_for(path)}
    assert [code for code, _ in responses] == [FX_PERMISSION_DENIED]


async def test_the_folders_above_home_show_only_the_way_to_it(two_accounts):
    async with two_accounts.session() as sftp:
        assert (await sftp.realpath("."), await sftp.realpath("../../..")) == ("/up/acme", "/")
        assert (await sftp.listdir("/"), await sftp.listdir("..")) == (["up"], ["acme"])
        await sftp.makedirs("/up/acme/a/b", exist_ok=True)
        for folder in "/", "/up", "/up/acme":
            for change in sftp.rmdir(folder), sftp.rename(folder, "/up/acme/a/c"):
                with pytest.raises(asyncssh.SFTPPermissionDenied):
                    await change
        space = await sftp.statvfs("/")
        assert space.blocks * space.frsize == two_accounts.store.quota_bytes


async def test_random_paths_reach_nothing_else_and_survive_a_restart(two_accounts):
    rig, rng = two_accounts, random.Random(1)
    parts = [b"..", b"..", b".", b"", b"a", b"b", b"up", b"acme", b"other", b"secret.tmp", b"\\"]
    parts += [b"\xff\xfe", b"x\0", b"files", b"1", b"index.sqlite", b"n" * 256, b"own.tmp"]

    def any_path():
        return b"/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 2, 3, 6])))

    async with rig.connect() as connection:
        raw = await RawSftp.open(connection)
        for _ in range(1200):
            kind, *fields = rng.choice([*requests_for(any_path(), any_path())])
            code, response = await raw.request(kind, *fields)
            if kind in ("OPEN", "OPENDIR") and code == FX_OK:
                read = ("READ", response, UInt64(0), UInt32(99))
                _, data = await raw.request(*read if kind == "OPEN" else ("READDIR", response))
                assert SECRET not in data
                assert (await raw.request("CLOSE", response))[0] == FX_OK
            assert bytes(rig.folder) not in response
            assert b"server failed" not in response
    folders = rig.store.folders
    assert len(folders) > 3
    await rig.start(OTHER, home="/up/acme", paths=["*.none"])
    assert rig.store.folders == folders


async def test_only_version_3_is_offered_and_all_other_requests_are_unsupported(two_accounts):
    async with two_accounts.connect() as connection:
        raw = await RawSftp.open(connection, version=6)
        assert raw.version == 3
        offered = {name.partition(b"@")[0].decode() for name in raw.extensions}
        assert offered == {"posix-rename", "fsync", "lsetstat", "limits", "statvfs", "fstatvfs"}
        _, handle = await raw.request("OPEN", String("copy"), WRITE, NO_ATTRIBUTES)
        paths = String(bytes(two_accounts.folder / "secret")), String("link")
        others = [b"hardlink@openssh.com", b"expand-path@openssh.com", b"home-directory", b""]
        others += [0, 1, 2, *range(19, 200), *range(201, 256)]  # 19 to 21 are for links
        requests = [(kind, *paths) for kind in others]
        requests += [(b"copy-data", handle, UInt64(0), UInt64(0), handle, UInt64(0))]
        requests += [(b"ranges@asyncssh.com", handle, UInt64(0), UInt64(9))]
        assert {(await raw.request(*request))[0] for request in requests} == {FX_OP_UNSUPPORTED}


async def test_a_handle_is_good_only_in_its_own_session(two_accounts):
    async with two_accounts.connect(username="other") as other, two_accounts.connect() as own:
        opening = "OPEN", String("secret.tmp"), UInt32(asyncssh.FXF_READ), NO_ATTRIBUTES
        _, handle = await (await RawSftp.open(other)).request(*opening)
        raw = await RawSftp.open(own)
        assert (await raw.request("READ", handle, UInt64(0), UInt32(99)))[0] == FX_FAILURE
        assert (await raw.request(*opening))[0] == FX_NO_SUCH_FILE


async def test_odd_names_are_kept_and_read_and_impossible_ones_are_refused(rig):
    await rig.start()
    odd = [b"\xff\xfe", b"..\\..\\a", b"n" * 255, b"-rf *", "naïve 名".encode(), b"d/" * 31 + b"a"]
    async with rig.session() as sftp:
        await sftp.makedirs("d/" * 31)
        for number, name in enumerate(odd):
            await put(sftp, name, lines(number))
        assert set(await sftp.listdir(b".")) == {*odd[:-1], b"d"}
        for name, reason in (
            (b"a\0b", "control character"),
            (b"a\nb", "control character"),
            (b"n" * 256, "at most 255 bytes"),
            (b"d/" * 32 + b"a", "at most 32 levels"),
            (b"a/" * 100_000, "at most 1024 bytes"),
        ):
            with pytest.raises(asyncssh.SFTPFailure, match=reason):
                await put(sftp, name, b"")
        await sftp.mkdir("e")
        with pytest.raises(asyncssh.SFTPFailure, match="at most 32 levels"):
            await sftp.rename("d", "e/d")
        with pytest.raises(asyncssh.SFTPFailure, match="into itself"):
            await sftp.rename("d", "d/d/e")
    assert sorted(await rig.settle()) == list(range(len(odd)))


async def test_there_is_no_shell_command_or_forwarding(rig):
    await rig.start()
    async with rig.connect() as connection:
        for command in None, "echo hello", "scp -t .":
            result = await connection.run(command)
            assert (result.exit_status, result.stdout) == (1, "")
            assert result.stderr.startswith("This server offers only SFTP")
        for refused in (
            connection.open_session(subsystem="netconf"),
            connection.open_session(term_type="xterm"),
            connection.open_connection(LOOPBACK, rig.receiver.port),
            connection.open_unix_connection(str(rig.folder / "socket")),
        ):
            with pytest.raises(asyncssh.ChannelOpenError):
                await refused
        for refused in (
            connection.start_server(lambda *_: None, LOOPBACK, 0),
            connection.start_unix_server(lambda *_: None, str(rig.folder / "socket")),
        ):
            with pytest.raises(asyncssh.ChannelListenError):
                await refused
