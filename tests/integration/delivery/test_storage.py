"""What `directory` and `s3` destinations both have to do."""

import asyncio
import gzip
import hashlib
import random

import pytest

from app.config.root import parse
from app.errors import ConfigError
from app.units import MIB
from tests.support.files import all_files
from tests.support.in_process import landed_paths
from tests.support.service import ndjson


class Folder:
    """A local folder, with the methods of a test's `Bucket`."""

    def __init__(self, path):
        self.path = path

    def settings(self, **overrides):
        return {"type": "directory", "directory": str(self.path)} | overrides

    def objects(self):
        return {str(f.relative_to(self.path)): f.read_bytes() for f in all_files(self.path)}

    def unfinished(self):
        return [name for name in self.objects() if name.endswith(".tmp")]


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path_factory):
    is_local = request.param == "directory"
    return Folder(tmp_path_factory.mktemp("out")) if is_local else request.getfixturevalue("bucket")


@pytest.fixture
def start(store, start_replica):
    return lambda **more: start_replica({"destinations": [store.settings(id="partner", **more)]})


async def in_pieces(content):
    for start in range(0, len(content), MIB):
        yield content[start : start + MIB]
        await asyncio.sleep(0)


async def test_records_land_with_their_control_file_and_once_for_a_key(store, start):
    replica = await start(controlFile={"text": "{records} {sha256}"}, compression="gzip")
    records = [{"n": 1}, {"n": "é"}]
    (path,) = landed_paths(await replica.post(records, "key"))
    assert landed_paths(await replica.post(records, "key")) == [path]
    data = store.objects()[path]
    assert gzip.decompress(data).splitlines() == ndjson(records).splitlines()
    control = f"2 {hashlib.sha256(data).hexdigest()}".encode()
    assert store.objects() == {path: data, f"{path}.ctl": control}
    metrics = (await replica.client.get("/metrics")).text
    assert 'sftpost_records_landed_total{destination="partner"} 2.0' in metrics


async def test_whole_files_keep_their_bytes_and_names_and_are_not_overwritten(store, start):
    replica = await start(format="file")
    files = {"empty": b"", "a/b c/é+&=;.pdf": b"x", "~/C:": b"y"}
    files |= {f"size{n}": random.Random(n).randbytes(8 * MIB + n) for n in (0, 1)}
    for name, content in files.items():
        assert landed_paths(await replica.put(name, in_pieces(content))) == [name]
        assert (await replica.put(name, b"other")).status_code == 409
    assert (store.objects(), store.unfinished()) == (files, [])


async def test_of_replicas_that_race_for_a_name_one_wins(store, start):
    tier = [await start(format="file") for _ in range(3)]
    for name in "abcd":
        puts = [each.put(name, b"%d" % n, (n % 2 and name) or None) for n, each in enumerate(tier)]
        statuses = [response.status_code for response in await asyncio.gather(*puts)]
        assert sorted(statuses) == [200, 409, 409]
        assert store.objects()[name] == b"%d" % statuses.index(200)
    assert store.unfinished() == []


async def test_a_replacement_takes_the_name_of_both_files(store, start):
    replica = await start(format="file", ifExists="replace", controlFile={"text": "{bytes}"})
    for content in (b"old", b"newer"):
        assert landed_paths(await replica.put("a", content)) == ["a"]
    assert (store.objects(), store.unfinished()) == ({"a": b"newer", "a.ctl": b"5"}, [])


async def test_a_large_body_that_is_refused_at_its_end_leaves_nothing(store, start):
    replica = await start(format="file")

    async def body():
        async for piece in in_pieces(bytes(9 * MIB)):
            yield piece
        async with asyncio.timeout(60):
            while not store.unfinished():
                await asyncio.sleep(0.01)

    digest = {"Content-Digest": f"sha-256=:{'A' * 43}=:"}
    url = "/v1/destinations/partner/files/a"
    assert (await replica.client.put(url, content=body(), headers=digest)).status_code == 400
    await replica.stop()
    assert (store.objects(), store.unfinished()) == ({}, [])


async def test_a_queue_lands_one_numbered_file(store, start_replica, tmp_path):
    queued = {"queue": {"schedule": "0 0 1 1 *"}, "fileName": "{seq}.csv", "format": "csv"}
    destination = store.settings(id="partner", **queued)
    replica = await start_replica({"destinations": [destination], "stateDir": tmp_path})
    for n in (1, 2):
        assert (await replica.post([{"n": n}])).status_code == 202
    await replica.deliver_queue()
    assert store.objects() == {"1.csv": b"n\r\n1\r\n2\r\n"}


@pytest.mark.slow
def test_an_encrypted_file_is_read_by_gnupg(store, in_process, gpg, tmp_path):
    public = gpg.public(gpg.new_key())
    service = in_process(store.settings(format="file", encrypt={"publicKey": public}))
    (path,) = landed_paths(service.put("a", b"secret"))
    (tmp_path / path).write_bytes(store.objects()[path])
    assert gpg.decrypt(tmp_path / path) == b"secret"


def test_check_leaves_nothing(store, check):
    result = check(store.settings())
    assert (result.status, "wrote" in result.out) == (0, True), result
    assert (store.objects(), store.unfinished()) == ({}, [])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"type": "directory"}, "directory: is required"),
        ({"type": "directory", "directory": "s3://a"}, "directory: must be .* not a URL"),
        ({"type": "directory", "directory": "a", "prefx": ""}, r"\]\.prefx: unknown"),
        ({"bucket": "s3://name/folder"}, "bucket: must be a bucket's name alone"),
        ({"directory": "a/../b"}, "directory: must be a folder in the bucket"),
        ({"endpoint": "store.example.com"}, "endpoint: must be a URL"),
        ({"region": "EU (Paris)"}, "region: must be a region's code"),
        ({"accessKey": "PATH"}, "both accessKey and secretKey"),
        ({"rename": False}, "rename: does not apply to type s3"),
        ({"fileMode": "600"}, "fileMode: does not apply to type s3"),
        ({"proxy": {"url": "socks5://proxy.example.com:1"}}, "proxy: must be an http://"),
    ],
)
def test_a_wrong_setting_is_named(settings, words):
    base = {} if "type" in settings else {"type": "s3", "bucket": "name"}
    with pytest.raises(ConfigError, match=words):
        parse({"destinations": [{"id": "a"} | base | settings]})
