"""An `s3` destination: refusals, lost responses, crashes, and unfinished uploads."""

import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from app.delivery.s3.parts import PART_BYTES, part_size
from app.units import GIB, TIB
from tests.deploy.exactly_once.replica import Replica
from tests.support.files import all_files
from tests.support.ftp_servers import write_certificate
from tests.support.in_process import failure, landed_paths
from tests.support.journals import eventually
from tests.support.programs import CHECKOUT, LOOPBACK, free_port, wait_until
from tests.support.proxies import Tinyproxy
from tests.support.replicas import key_header
from tests.support.s3 import ACCESS_KEY, SECRET_KEY

DENIED = 403, "AccessDenied"
LARGE = random.Random(1).randbytes(2 * PART_BYTES + 5)


@pytest.fixture
def files(bucket, in_process):
    return lambda unchecked={}, **more: in_process(
        bucket.settings(format="file", **more), **unchecked
    )


def operations(bucket, key):
    return [operation for operation, each in bucket.requests if each == key]


def metric(service, name, labels=""):
    series = f'sftpost_{name}{{destination="partner"{labels}}} '
    return float(service.get("/metrics").text.partition(series)[2].split()[0])


def duplicates(service):
    return metric(service, "possible_duplicate_records_total")


@pytest.mark.slow
def test_rclone_reads_what_landed_through_faults(bucket, files, tmp_path):
    service = files(directory="/in/box/")
    bucket.fail("part", 503, "SlowDown", skip=1, times=2)
    bucket.fail("part", skip=2)
    bucket.fail("part", 400, "ExpiredToken", skip=2)
    bucket.fail("complete", 500, "InternalError")
    assert landed_paths(service.put("é/large", LARGE)) == ["é/large"]
    assert operations(bucket, "in/box/é/large").count("create") == 1
    assert operations(bucket, "in/box/é/large").count("part") <= 3 + 4  # parts, faults
    assert landed_paths(service.put("a b+c", b"small")) == ["a b+c"]
    assert operations(bucket, "in/box/a b+c") == ["head", "put"]
    bucket.copy_to(tmp_path / "copy")
    box = tmp_path / "copy/in/box"
    read = {str(path.relative_to(box)): path.read_bytes() for path in all_files(box)}
    assert (read, bucket.unfinished()) == ({"é/large": LARGE, "a b+c": b"small"}, [])


@pytest.mark.parametrize(
    ("error", "cause", "words"),
    [
        ((403, "InvalidAccessKeyId"), "sign_in", "Check accessKey"),
        ((403, "SignatureDoesNotMatch"), "sign_in", "Check secretKey"),
        ((401, "Unauthorized"), "sign_in", "Check accessKey and secretKey"),
        ((301, ""), "no_directory", "a redirect. Check endpoint"),
        ((404, "NoSuchBucket"), "no_directory", "Create the bucket"),
        (
            (400, "AuthorizationHeaderMalformed", "<Region>eu-west-3</Region>"),
            "no_directory",
            "in the region 'eu-west-3', not in us-east-1",
        ),
        (DENIED, "permission", "s3:PutObject"),
        ((507, "XMinioStorageFull"), "server", "free space"),
    ],
)
def test_a_refusal_names_its_cause(bucket, fails, error, cause, words):
    for operation in ("list", "head", "put", "create"):
        bucket.fail(operation, *error, times=None)
    answer = fails(bucket.settings(region="us-east-1", retryForSecs=0), cause, words)
    assert "unconfirmed" not in answer.json()


def test_an_endpoint_that_is_down_or_not_s3_is_named(bucket, fails):
    down = bucket.settings(endpoint=f"http://{LOOPBACK}:{free_port()}", retryForSecs=0)
    fails(down, "connection", "cannot connect", "Check endpoint")
    for operation in ("put", "create"):
        bucket.fail(operation, 200, "", times=None)
    bucket.fail("list", *DENIED, times=None)
    fails(bucket.settings(retryForSecs=0), "connection", "not that of an S3 API")


@pytest.mark.slow
def test_tls_is_verified_also_through_a_proxy(bucket, fails, files, running, tmp_path):
    certificate, key = write_certificate(tmp_path)
    secure = {"endpoint": running(bucket.server.listening((certificate, key)))}
    fails(bucket.settings(**secure), "host_key", "not trusted", "caFile")
    proxy = running(Tinyproxy(authenticates=True))
    service = files(**secure, caFile=certificate, proxy=proxy.settings())
    assert landed_paths(service.put("a", b"x")) == [*bucket.objects()]
    assert secure["endpoint"].removeprefix("https://") in proxy.targets


def test_without_keys_the_identity_of_the_platform_is_used(bucket, fails, in_process, monkeypatch):
    keyless = {name: value for name, value in bucket.settings().items() if "Key" not in name}
    fails(keyless, "sign_in", "no credentials were found")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    monkeypatch.setenv("HTTP_PROXY", f"http://{LOOPBACK}:{free_port()}")
    assert landed_paths(in_process(keyless).post([{"n": 1}])) == [*bucket.objects()]


def test_a_changed_key_needs_no_restart(bucket, files, tmp_path):
    (key := tmp_path / "key").write_text("wrong")
    service = files(accessKey={"file": key})
    assert "Check accessKey" in failure(service.put("a", b"x"))
    key.write_text(ACCESS_KEY)
    assert landed_paths(service.put("a", b"x")) == ["a"]
    bucket.fail("put", 400, "ExpiredToken")
    assert (landed_paths(service.put("b", b"x")), duplicates(service)) == (["b"], 0)


@pytest.mark.parametrize("key", [None, "key"])
def test_a_lost_response_repeats_nothing_and_another_writer_is_never_overwritten(
    bucket, files, key
):
    service, last = files(), "complete" if key else "put"

    def put(name):
        return service.put(name, b"ours", key_header(key and name))

    bucket.fail(last, after=True)
    assert (landed_paths(put("lost")), duplicates(service)) == (["lost"], 0)
    assert operations(bucket, "lost").count(last) == 1
    bucket.fail(last)
    assert landed_paths(put("cut")) == ["cut"]
    bucket.hold(last, then=lambda: bucket.put("raced", b"them")).released.set()
    assert put("raced").status_code == 409
    bucket.fail(last, then=lambda: bucket.put("same", b"ours"))
    assert put("same").status_code == 409
    assert bucket.objects() == {"lost": b"ours", "cut": b"ours", "raced": b"them", "same": b"ours"}
    wait_until(lambda: not bucket.unfinished(), what="the aborts")


@pytest.mark.parametrize(
    ("choice", "status", "objects"),
    [("resend", 200, {"a": b"x"}), ("assumeLanded", 200, {}), ("fail", 503, {})],
)
def test_if_unconfirmed_decides_for_an_object_that_was_collected(
    bucket, files, choice, status, objects
):
    service = files(ifUnconfirmed=choice)
    bucket.fail("complete", after=True, then=lambda: bucket.delete("a"))
    assert service.put("a", b"x", key_header("key")).status_code == status
    assert (bucket.objects(), duplicates(service)) == (objects, len(objects))


def test_an_identity_that_may_only_write_delivers(bucket, files, check):
    for operation in ("list", "head", "get", "list_uploads", "abort", "delete"):
        bucket.fail(operation, *DENIED, times=None)
    service = files()
    assert [service.put("a", b"x").status_code for _ in range(2)] == [200, 409]
    bucket.fail("put", after=True)
    assert "It may have landed" in failure(service.put("b", b"x"))
    result = check(bucket.settings())
    assert result.status == 0
    assert all(words in result.out for words in ("may not abort", "s3:GetObject", "may not list"))


@pytest.mark.parametrize(("last", "status"), [("put", 501), ("complete", 400)])
def test_a_store_without_conditional_writes_still_keeps_a_name(bucket, files, last, status):
    service, bucket.has_conditional_writes = files(), False
    bucket.fail(last, status, "NotImplemented")
    puts = [service.put("a", n.encode(), key_header(n if status == 400 else None)) for n in "12"]
    assert [put.status_code for put in puts] == [200, 409]
    assert bucket.objects() == {"a": b"1"}


def test_an_upload_that_cannot_be_completed_starts_again(bucket, files):
    service = files(ifUnconfirmed="fail")
    errors = [(409, "ConditionalRequestConflict"), (400, "InvalidPart"), (200, "InvalidPart")]
    for name, error in zip("abc", errors, strict=True):
        bucket.fail("complete", *error)
        assert landed_paths(service.put(name, b"x", key_header(name))) == [name]
        assert operations(bucket, name).count("create") == 2
    assert (bucket.unfinished(), duplicates(service)) == ([], 0)


def test_an_error_in_the_body_of_a_200_is_an_error(bucket, files):
    service = files(ifUnconfirmed="fail")
    bucket.fail("complete", 200, "InternalError")
    assert landed_paths(service.put("a", b"x")) == ["a"]
    bucket.fail("complete", 200, "AccessDenied")
    assert "s3:PutObject" in failure(service.put("b", b"x"))
    assert (bucket.objects(), bucket.unfinished()) == ({"a": b"x"}, [])


def test_a_token_that_expires_is_noticed_though_a_head_gives_no_reason(bucket, files):
    service = files()
    assert landed_paths(service.put("a", b"x")) == ["a"]
    for operation in ("head", "list"):
        bucket.fail(operation, 400, "ExpiredToken")
    assert landed_paths(service.put("b", b"x")) == ["b"]


def test_a_failed_replacement_leaves_the_old_file_with_its_control_file(bucket, files):
    service, seen = files(ifExists="replace", controlFile={"text": "{bytes}"}), []
    assert landed_paths(service.put("a", b"old")) == ["a"]
    bucket.fail("complete", *DENIED, then=lambda: seen.extend(bucket.objects()))
    assert "s3:PutObject" in failure(service.put("a", b"newer"))
    assert (seen, bucket.unfinished()) == (["a"], [])
    assert bucket.objects() == {"a": b"old", "a.ctl": b"3"}


def test_a_data_file_is_taken_back_if_its_control_file_is_refused(bucket, files):
    service = files(controlFile={})
    bucket.fail("put", *DENIED, skip=1)
    assert "s3:PutObject" in failure(service.put("a", b"x"))
    assert bucket.objects() == {}
    assert service.put("/".join(["x" * 200] * 5) + "y" * 18, b"x").status_code == 422


def test_an_upload_that_was_aborted_or_stalls_starts_again(bucket, files):
    service = files({"stall_after_secs": 1})
    bucket.hold("complete", then=bucket.model.multiparts.clear).released.set()
    bucket.hold("part", skip=1)
    assert landed_paths(service.put("a", b"x", key_header("key"))) == ["a"]
    assert metric(service, "stalls_total", ',operation="write"') >= 1
    assert (bucket.objects(), duplicates(service)) == ({"a": b"x"}, 0)


def test_a_sweep_removes_a_leftover_mark_and_spares_an_upload_with_a_new_part(bucket, files):
    service, content = files(), LARGE[:PART_BYTES]
    bucket.fail("abort", *DENIED)
    assert landed_paths(service.put("in/a", content)) == ["in/a"]
    (leftover,) = bucket.unfinished()
    assert leftover.startswith("in/.sftpost-")
    hold = bucket.hold("part", skip=1)
    with ThreadPoolExecutor() as callers:
        putting = callers.submit(service.put, "b", content + b"x")
        wait_until(lambda: any(each.parts for each in list(bucket.model.multiparts.values())))
        files()
        wait_until(lambda: leftover not in bucket.unfinished(), what="the other's sweep")
        hold.released.set()
        assert landed_paths(putting.result()) == ["b"]
    assert (operations(bucket, "b").count("create"), bucket.unfinished()) == (1, [])


def test_parts_fit_any_size():
    assert part_size(0) == part_size(55 * GIB) == PART_BYTES
    armored = 4 / 3 * 65 / 64
    assert all(part_size(size) * 10_000 > size * armored for size in (60 * GIB, TIB, 5 * TIB))


def test_botocore_is_loaded_only_for_a_bucket():
    code = "import sys, app.runtime; sys.exit('botocore' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, check=True)


async def test_a_request_that_outlives_its_process_cannot_land_a_second_copy(bucket, start_replica):
    config = {"destinations": [bucket.settings(id="partner")], "shutdownSecs": 0}
    first, late = await start_replica(config), bucket.hold("complete")
    posting = asyncio.create_task(first.post([{"n": 1}], "key"))
    await eventually(late.reached.is_set)
    await first.runtime.shut_down()
    assert (await posting).status_code == 503
    abort = bucket.hold("abort")
    second = await start_replica(config)
    await eventually(abort.reached.is_set)
    late.released.set()
    await eventually(late.answered.is_set)
    abort.released.set()
    assert landed_paths(await second.post([{"n": 1}], "key")) == [*bucket.objects()]


@pytest.mark.slow
def test_a_kill_at_any_step_repeats_nothing_and_leaves_nothing(s3_server, running, tmp_path):
    steps = [("part", {}), ("complete", {}), ("complete", {"after": True})]
    steps += [("complete", {"skip": 1}), ("complete", {"skip": 1, "after": True})]
    *buckets, large = (running(s3_server.new_bucket()) for _ in range(len(steps) + 1))
    holds = [each.hold(step, **how) for each, (step, how) in zip(buckets, steps, strict=True)]
    holds.append(large.hold("part", skip=1, times=None))
    common = {"controlFile": {}, "prefix": "", "ifUnconfirmed": "fail"}
    destinations = [each.settings(id=each.name, **common) for each in buckets]
    destinations.append(large.settings(id="large", format="file", directory="ours"))
    service = running(Replica({"destinations": destinations}, {}, 2, None, None))

    def post(bucket):
        return service.post([{"n": 1}], bucket.name, headers=key_header("key"))

    with ThreadPoolExecutor(len(holds)) as callers:
        callers.map(post, buckets)
        callers.submit(service.put, "a", LARGE, destination="large")
        wait_until(lambda: all(hold.reached.is_set() for hold in holds), what="each step")
        wait_until(lambda: any(each.parts for each in large.model.multiparts.values()))
        service.kill()
    theirs = s3_server.backend.create_multipart_upload(
        large.name, "ours/theirs", {}, "STANDARD", {}, None, "", ""
    )
    s3_server.backend.upload_part(large.name, theirs.id, 1, b"x")
    for upload in large.model.multiparts.values():
        for part in upload.parts.values():
            part.last_modified -= timedelta(days=1)

    service.start()
    for bucket in buckets:
        (path,) = landed_paths(post(bucket))
        assert [*bucket.objects()] == [path, f"{path}.ctl"]
        wait_until(lambda bucket=bucket: not bucket.unfinished(), what="the abort")
    assert service.metric("sftpost_possible_duplicate_records_total") == 0
    wait_until(lambda: service.metric("sftpost_orphaned_temp_files_removed_total"), what="a sweep")
    wait_until(lambda: large.unfinished() == ["ours/theirs"], what="the abort of the mark")
