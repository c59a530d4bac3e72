"""Compares the server's disk with what the callers sent and were told, and with the journal."""

import hashlib
import os
from collections import Counter, defaultdict

from tests.support.files import read_records


def visible_paths(inbox):
    """Unlike `visible_files`, it is quick enough to call several times a second."""
    return {
        f"{folder}/{name}".removeprefix(f"{inbox}/")
        for folder, _, names in os.walk(inbox)
        for name in names
        if not name.startswith(".")
    }


def compare(inbox, requests, deliveries, ever_seen):
    """Raises unless each request landed exactly once, and gives the totals."""
    paths = visible_paths(inbox)
    assert not ever_seen - paths, f"the partner saw files that are gone: {ever_seen - paths}"
    control_files = {path for path in paths if path.endswith(".done")}
    files, copies = _read(inbox, paths - control_files, requests)
    by_key = {delivery["key"]: delivery for delivery in deliveries}
    assert len(deliveries) == len(by_key) == len(requests), "not one delivery for each key"
    for request in requests:
        found, sent = copies.pop(request.key, Counter()), Counter(range(request.records or 1))
        assert not sent - found, f"lost: {request}"
        assert not found - sent, f"repeated: {request} in {files[request.key]}"
        delivery = by_key[request.key]
        assert request.ids == {delivery["id"]}, f"not one id: {request}"
        assert (delivery["state"], delivery["destination"]) == ("landed", request.destination)
        for told in (delivery, *request.successes):
            assert (told["records"], told["landedAt"]) == (request.records, delivery["landedAt"])
            listed = [
                (f"{request.destination}/{f['path']}", f["records"], f["bytes"], f["sha256"])
                for f in told["files"]
            ]
            assert sorted(listed) == sorted(files[request.key]), (told, files[request.key])
    assert not copies, f"nobody sent {copies}"
    numbered = [files[r.key][0] for r in requests if r.destination == "numbered"]
    numbers = _check_numbers(inbox, numbered, control_files)
    return {
        "keys": dict(Counter(request.destination for request in requests)),
        "keys with several files": sum(len(own) > 1 for own in files.values()),
        "records": sum(request.records for request in requests),
        "data files": len(paths - control_files),
        "numbers used": len(numbers),
        "numbers skipped": max(numbers) - len(numbers),
    }


def _read(inbox, paths, requests):
    """By key: its files, and how often each record is in them. A whole file is record 0."""
    files, copies = defaultdict(list), defaultdict(Counter)
    whole = {request.body: request.key for request in requests if not request.records}
    for path in paths:
        content = (inbox / path).read_bytes()
        if is_whole := path.startswith("whole/"):
            assert content in whole, f"nobody sent {path}"
        records = [{"key": whole[content], "n": 0}] if is_whole else read_records(inbox / path)
        assert records, f"{path} is empty"
        for record in records:
            copies[record["key"]][record["n"]] += 1
        digest = hashlib.sha256(content).hexdigest()
        for key, count in Counter(record["key"] for record in records).items():
            files[key].append((path, 0 if is_whole else count, len(content), digest))
    return files, copies


def _check_numbers(inbox, numbered, control_files):
    assert control_files == {f"{path}.done" for path, *_ in numbered}
    numbers = Counter()
    for path, _, _, digest in numbered:
        number = int(path.partition("-")[2].removesuffix(".ndjson"))
        assert (inbox / f"{path}.done").read_text() == f"{number} {digest}", path
        numbers[number] += 1
    assert numbers.total() == len(numbers), f"numbers were used twice: {numbers.most_common(5)}"
    return numbers
