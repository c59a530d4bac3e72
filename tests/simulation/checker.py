"""Checks the guarantees by comparing the responses with the simulated server's files."""

import gzip
import hashlib
import json
import posixpath
from collections import Counter, defaultdict
from contextvars import ContextVar

from tests.simulation.disk import DIRECTORY, is_hidden
from tests.simulation.world import API_KEY, PASSWORD, SECRETS

_LONGEST_WAIT = 900


class GuaranteeChecker:
    """Watches one simulated run. Each `check_` method asserts some of the guarantees."""

    def __init__(self, world, schedule):
        self.world, self.server, self.settings = world, world.server, world.settings
        self.schedule = schedule
        self.sender = ContextVar("sender")
        self.replies = []
        self._acknowledged = set()  # of files
        self._receipts = defaultdict(list)  # by batch, also of attempts that nobody waits for
        self._not_joined = []  # batches that were accepted while an attempt was in progress
        accept = world.ingest.accept

        def noting(conversion, lease, receipt):
            if receipt.is_replay:
                return accept(conversion, lease, receipt)
            earlier = self._receipts[self.sender.get()]
            if any(not each.outcome for each in earlier):
                self._not_joined.append(self.sender.get())
            earlier.append(receipt)
            return accept(conversion, lease, receipt)

        world.ingest.accept = noting

    def check_reply(self, records, reply):
        """Checks one response against what the server holds at the moment that it arrives."""
        self.replies.append(reply)
        assert self.world.destination.budget.used <= self.settings.buffer_bytes
        assert reply.seconds < _LONGEST_WAIT, "a caller was left hanging"
        assert reply.status in (None, 200, 409, 429, 503), reply
        assert reply.status not in (429, 503) or "retry-after" in reply.headers
        if reply.status == 200:
            self._check_acknowledged(records, reply)
        elif reply.status == 409:
            assert self.settings.file_per_batch
        elif reply.status and self._has_only_transient_faults():
            assert reply.status == 429, f"a passing fault reached the caller: {reply}"
        for path in reply.paths("landed"):
            assert path in self.server.delivered(), "a file listed as landed is not there"

    def check_that_all_has_settled(self):
        receipts = [receipt for some in self._receipts.values() for receipt in some]
        assert all(receipt.outcome for receipt in receipts), "a batch never settled"
        assert self.world.destination.budget.used == 0, "the buffer did not return to zero"

    def check_that_it_has_recovered(self):
        # Only the next file finds out that a missing directory is back.
        lacked_directory = self.world.metric("failures_total", cause="no_directory")
        if not (self.server.connections[-1].is_closed() or lacked_directory):
            assert self.world.metric("destination_up") == 1, "connected, but reported as down"

    def check_that_nothing_is_left(self):
        assert self.server.forbidden or not self.server.hidden(), "a temporary file outlived sweeps"

    def check_files(self):
        server = self.server
        assert not server.replaced, "a file was replaced"
        assert self._acknowledged.isdisjoint(file for _, file in server.removed), (
            "an acknowledged file was deleted"
        )
        for path in [*server.files, *server.collected]:
            staged = path.startswith("/tmp/") and is_hidden(path)
            assert path.startswith(f"{DIRECTORY}/") or staged, "a file is outside the folders"
        for file in self._acknowledged:
            self._read(file)
        if self.settings.rename:
            self._check_all_that_appeared()
            self._check_that_every_copy_was_declared()
        assert not self._not_joined, "a resent batch did not join its attempt in progress"

    def check_metrics(self):
        metric = self.world.metric
        for operation in ("mkdir", "open", "write", "sync", "close", "rename", "remove", "stat"):
            assert metric("stalls_total", operation=operation) == self.server.stalls[operation]
        answered = Counter(reply.status for reply in self.replies)
        successes = [metric("batches_total", outcome=name) for name in ("landed", "replayed")]
        assert sum(successes) == answered[200]
        assert metric("batches_total", outcome="failed") == answered[503]
        assert metric("batches_total", outcome="no_room") == answered[429]
        assert metric("held_requests") == metric("open_files") == metric("buffer_bytes") == 0
        assert metric("files_landed_total") <= len(self.server.appeared), "counted, but never there"
        acknowledged = sum(len(self._read(file)) for file in self._acknowledged)
        assert metric("records_landed_total") >= acknowledged
        self._check_failure_metrics(metric)
        if self.schedule.shutdown_at is None:
            assert (metric("destination_up"), metric("stalled")) == (1, 0)
            assert self.server.forbidden or metric("orphaned_temp_files") == 0
        if self.settings.rename:
            removed = {file for _, file in self.server.removed}
            stayed = [{at: file} for at, file, *_ in self.server.appeared if file not in removed]
            copies = Counter(record for file in stayed for record in self._ids(file))
            surplus = copies.total() - len(copies)
            assert metric("possible_duplicate_records_total") >= surplus
        logs_and_responses = str([self.world.logs, self.replies])
        assert SECRETS[API_KEY] not in logs_and_responses
        assert SECRETS[PASSWORD] not in logs_and_responses

    def _check_failure_metrics(self, metric):
        fired = {fault.kind for fault in self.schedule.faults if fault.fired} - {"slow"}
        events = {event for _, event in self.schedule.events} - {"collect"}
        assert metric("retries_total") <= metric("failures_total")
        if "freeze" not in fired:
            assert metric("failures_total", cause="stall") == 0
        if not (fired or events or self.server.read_only or self.server.forbidden):
            named = self.settings.file_per_batch  # two clients' names may clash at the rename
            assert metric("failures_total") == 0 or named

    def _has_only_transient_faults(self):
        """Whether nothing happens but a few lost connections, which retries must hide."""
        schedule, server = self.schedule, self.server
        breaks = [fault for fault in schedule.faults if fault.kind != "slow"]
        return (
            all(fault.kind in ("cut", "exit") for fault in schedule.faults)
            and sum(fault.times for fault in breaks) <= 3
            and all(event != "go_down" for _, event in schedule.events)
            and not (server.forbidden or server.read_only or server.loses_directory_for)
            and not (self.settings.if_unconfirmed == "fail" and self._can_lack_evidence())
            and schedule.shutdown_at is None
            and self.settings.retry_for_secs >= 30
        )

    def _can_lack_evidence(self):
        """Whether a file can be under neither of its names after a rename that got no response."""
        server = self.server
        collects = any(event == "collect" for _, event in self.schedule.events)
        return collects or server.forbidden or server.discards_uploads or server.loses_directory_for

    def _check_acknowledged(self, records, reply):
        found = []
        for path, share in zip(reply.paths(), reply.body["files"], strict=True):
            file = self._find(path, records[0]["batch"])
            if not self._was_read_back(path):
                assert file.closed, "acknowledged before the file was closed"
                assert file.synced or not self.server.offers_sync, "acknowledged before the sync"
            assert share["bytes"] == len(file.data) <= self.settings.max_object_bytes
            own = [record for record in self._read(file) if record["batch"] == records[0]["batch"]]
            assert len(own) == share["records"]
            assert own == sorted(own, key=lambda record: record["n"]), "records were reordered"
            for record in own:
                prefix = records[record["n"]]["__destination"]["prefix"]
                assert "/" not in path.removeprefix(f"{DIRECTORY}/{prefix}")
            found += own
            self._acknowledged.add(file)
            if self.settings.control_file:
                self._check_control_file(path, file)
        sent = [{k: v for k, v in record.items() if k != "__destination"} for record in records]
        assert sorted(found, key=lambda record: record["n"]) == sent, "records were lost or changed"

    def _was_read_back(self, path):
        """With `rename: false`, a whole file counts as landed even if its close was lost."""
        return not self.settings.rename and ("read", path) in (c[1:] for c in self.server.calls)

    def _find(self, path, batch):
        """The batch's file at `path`. A name can be reused once its file was collected."""
        gone = {file for _, file in self.server.removed}
        files = [file for at, file, *_ in self.server.appeared if at == path and file not in gone]
        assert files, "acknowledged, but not under its final name"
        own = (file for file in files[:0:-1] if batch in {r["batch"] for r in self._read(file)})
        return next(own, files[0])

    def _check_control_file(self, path, file):
        wanted = (
            f"path={path.removeprefix(DIRECTORY + '/')}\n"
            f"sha256={hashlib.sha256(file.data).hexdigest()}\nkey={SECRETS[API_KEY]}\n"
        )
        controls = [c for at, c, *_ in self.server.appeared if at == self._control_path(path)]
        is_read = self._was_read_back(self._control_path(path))
        assert any((c.closed or is_read) and c.data == wanted.encode() for c in controls), (
            "acknowledged before its control file"
        )

    def _control_path(self, path):
        if folder := self.settings.control_file.directory:
            path = f"{DIRECTORY}/{folder}{posixpath.basename(path)}"
        return f"{path}.ctl"

    def _check_all_that_appeared(self):
        digests = {}
        landings = Counter()
        for path, file, closed, synced in self.server.appeared:
            assert closed, "an unfinished file was visible"
            assert synced or not self.server.offers_sync, "renamed before the sync"
            if path.endswith(".ctl"):
                lines = dict(line.split("=") for line in file.data.decode().splitlines())
                data = digests.get(lines["sha256"])
                assert data, "a control file came before its data file"
                assert data not in [file for _, file in self.server.removed], (
                    "a control file's data was deleted"
                )
            else:
                digests[hashlib.sha256(file.data).hexdigest()] = file
                landings.update(self._ids({path: file}))
        may_resend = self.settings.if_unconfirmed == "resend" and self._can_lack_evidence()
        for (batch, _), count in landings.items():
            is_keyed = "idempotency_key" in self.schedule.clients[batch].options
            most = 1 if is_keyed else len(self._receipts[batch])
            assert may_resend or count <= most, "a file landed twice"

    def _check_that_every_copy_was_declared(self):
        for path, file in self.server.delivered().items():
            for batch in {batch for batch, _ in self._ids({path: file})}:
                outcomes = [receipt.outcome for receipt in self._receipts[batch]]
                declared = [f.path for each in outcomes for f in (*each.files, *each.unconfirmed)]
                assert path.removeprefix(f"{DIRECTORY}/") in declared, "a file landed in secret"

    def _ids(self, files):
        data = [file for path, file in files.items() if not path.endswith(".ctl")]
        return [(record["batch"], record["n"]) for file in data for record in self._read(file)]

    def _read(self, file):
        try:
            gzipped = self.settings.compression == "gzip"
            text = (gzip.decompress(file.data) if gzipped else file.data).decode()
            if self.settings.format == "json":
                return json.loads(text)
            return [json.loads(line) for line in text.splitlines()]
        except Exception as error:
            raise AssertionError("a damaged file is under a final name") from error
