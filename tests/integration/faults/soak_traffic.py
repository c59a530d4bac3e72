"""The soak's callers and partner, and the comparison of what each of them saw."""

import gzip
import http.client
import itertools
import json
import os
import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from tests.support.files import visible_files
from tests.support.programs import LOOPBACK
from tests.support.service import NDJSON, ndjson

CALLERS = 4
_LONGEST_ANSWER_SECS = 90


@dataclass
class Batch:
    number: int
    count: int
    unanswered: int = 0
    """Sends that got no answer, each of which may have landed whole."""
    admitted: int = 0
    """Records that 503s listed as landed or unconfirmed."""
    files: list = field(default_factory=list)
    """From the 200."""


class Traffic:
    """Callers that resend each batch until it is acknowledged, and a partner who reads at once."""

    def __init__(self, port, inbox, seed):
        self.batches = []
        self.answers = []
        self.problems = []
        self._port, self._inbox, self._seed = port, inbox, seed
        self._numbers = itertools.count()
        self._last_success = [0.0] * CALLERS
        self._seen = set()
        self._stopping = threading.Event()

    @contextmanager
    def running(self):
        """On leaving, waits until every batch begun is acknowledged."""
        self._stopping.clear()
        jobs = [(self._call, caller) for caller in range(CALLERS)] + [(self._watch,)]
        threads = [threading.Thread(target=self._guard, args=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
        for thread in threads:
            thread.join(2 * _LONGEST_ANSWER_SECS)
            assert not thread.is_alive(), "a batch was never acknowledged"

    def all_served_since(self, moment):
        assert not self.problems, self.problems
        return min(self._last_success) > moment

    def compare(self):
        """Checks every record against the files, and gives the totals."""
        assert not self.problems, self.problems
        copies, shares, sizes = defaultdict(Counter), {}, {}
        for file in visible_files(self._inbox):
            path = str(file.relative_to(self._inbox))
            records = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
            shares[path], sizes[path] = Counter(r["batch"] for r in records), file.stat().st_size
            for record in records:
                copies[record["batch"]][record["id"]] += 1
        duplicates = 0
        for batch in self.batches:
            found = copies.pop(batch.number, Counter())
            assert set(found) == set(range(batch.count)), f"records were lost: {batch}"
            extra = found.total() - batch.count
            assert extra <= batch.admitted + batch.unanswered * batch.count, f"doubled: {batch}"
            duplicates += extra
            assert sum(file["records"] for file in batch.files) == batch.count, batch
            for file in batch.files:
                assert sizes.get(file["path"]) == file["bytes"], f"a file is gone: {batch}"
                assert shares[file["path"]][batch.number] >= file["records"], batch
        assert not copies, "records that nobody sent"
        return {
            "batches": len(self.batches),
            "records": sum(batch.count for batch in self.batches),
            "files": len(sizes),
            "duplicate records": duplicates,
            "answers": dict(Counter(self.answers)),
        }

    def _guard(self, job, *args):
        try:
            job(*args)
        except Exception as error:  # noqa: BLE001 - raised again by the main thread
            self.problems.append(repr(error))

    def _call(self, caller):
        chance = random.Random(f"{self._seed}-{caller}-{len(self.batches)}")
        connection = http.client.HTTPConnection(LOOPBACK, self._port, _LONGEST_ANSWER_SECS)
        with closing(connection):
            while not self._stopping.is_set():
                batch, body = self._new_batch(chance)
                headers = {"Content-Type": NDJSON}
                if caller % 2:
                    headers["Idempotency-Key"] = str(batch.number)
                started = time.monotonic()
                while not self._send(connection, batch, body, headers):
                    time.sleep(0.1)
                self._last_success[caller] = started
                time.sleep(chance.uniform(0, 0.04))

    def _new_batch(self, chance):
        """Mostly small; now and then too large for one file. Half of them go to two folders."""
        count, size = (400, 3000) if chance.random() < 0.02 else (chance.randint(1, 20), 100)
        batch = Batch(next(self._numbers), count)
        self.batches.append(batch)
        folders = chance.choice(["a", "ab"])
        return batch, ndjson(
            {
                "__destination": {"prefix": f"{batch.number // 200}{chance.choice(folders)}/"},
                "batch": batch.number,
                "id": index,
                "filler": chance.randbytes(size).hex(),
            }
            for index in range(count)
        )

    def _send(self, connection, batch, body, headers):
        try:
            connection.request("POST", "/v1/destinations/partner/batches", body, headers)
            response = connection.getresponse()
            answer = json.load(response)
        except (ConnectionError, http.client.HTTPException) as error:  # a timeout is a hang
            connection.close()
            batch.unanswered += not isinstance(error, ConnectionRefusedError)
            return False
        self.answers.append(response.status)
        if response.status == 200:
            batch.files = answer["files"]
            return True
        assert response.status in (429, 503), answer
        assert response.getheader("Retry-After"), answer
        doubtful = [*answer.get("landed", ()), *answer.get("unconfirmed", ())]
        batch.admitted += sum(file["records"] for file in doubtful)
        return False

    def _watch(self):
        """Reads each file as soon as it shows. Gzip's trailer proves that it is whole."""
        changed = {}
        while not self._stopping.wait(0.01):
            for folder in list(os.scandir(self._inbox)):
                stamp = folder.stat().st_mtime_ns
                if changed.get(folder.name) != stamp:
                    changed[folder.name] = stamp
                    self._read_new(self._inbox / folder.name)

    def _read_new(self, folder):
        for name in {entry.name for entry in list(os.scandir(folder))} - self._seen:
            if not name.startswith("."):
                self._seen.add(name)
                with suppress(FileNotFoundError):  # a failed batch's file is taken back
                    content = gzip.decompress((folder / name).read_bytes())
                    assert content.endswith(b"}\n"), f"{name} was visible before it was whole"
