"""Checks promise 7, the responses and the journal against the simulated server's own history."""

import csv
import gzip
import hashlib
import io
import itertools
import json
import posixpath
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.parquet as pq

from tests.simulation.disk import DIRECTORY, is_hidden
from tests.simulation.virtual_time import now

TAKEOVER_SECS = 30


def _digest(file):
    return hashlib.sha256(file.data).hexdigest()


class TierChecker:
    """Watches one run.

    `exceptions` counts what `ifUnconfirmed` decided: by its value, by whether that was for a file
    or a control file, and by whether the partner had in fact got it. `records_excepted`
    counts the keyed records that were repeated or lost as a result.
    """

    def __init__(self, cluster, schedule, logs):
        self.cluster, self.server, self.store = cluster, cluster.server, cluster.store
        self.schedule, self.settings, self.logs = schedule, schedule.settings, logs
        self.choice = self.settings.get("ifUnconfirmed", "resend")
        self.sent = {}  # the records, by caller
        self.attempts = defaultdict(list)
        self.replies = []
        self.replies_to = defaultdict(list)
        self.exceptions = Counter()
        self.records_excepted = Counter()
        self._records = {}

    def note_reply(self, number, reply):
        self.replies.append(reply)
        self.replies_to[number].append(reply)

    def files_awaiting_admin(self, delivery):
        own = {
            share["file"] for share in self.store.rows("shares") if share["delivery"] == delivery
        }
        rows = (row for row in self.store.rows("files") if row["id"] in own)
        return [row for row in rows if row["state"] == "unconfirmed"]

    def has_arrived(self, row):
        """If sftpost saw the data file land, the question is about its control file."""
        if self.store.files[row["id"]].has_landed:
            files = self.server.control_uploads(row["sha256"])
            return not self._arrivals(control=True).keys().isdisjoint(files)
        return not self._arrivals().keys().isdisjoint(self._uploads_of(row))

    def check_end(self):
        self.rows = {table: self.store.rows(table) for table in ("deliveries", "files", "shares")}
        self._check_exactly_once()
        for number, replies in self.replies_to.items():
            self._check_replies(number, replies)
        self._check_control_files()
        self._check_numbers()
        self._check_names()
        self._check_marks()
        self._check_journal_files()
        self._check_journal_deliveries()
        self._check_takeovers()
        for _, _, closed, _ in self.server.appeared:
            assert closed, "an unfinished file was visible"
        assert not self.server.replaced or self._replaces, "a file was replaced"

    def check_after_the_sweep(self):
        left = [path for path in self.server.hidden() if "-old." not in path]
        assert self.server.forbidden or not left, f"a temporary file outlived the sweep: {left}"

    @property
    def _replaces(self):
        return self.settings.get("ifExists") == "replace"

    def _arrivals(self, *, control=False):
        """The path of each file that has landed, unless sftpost has deleted it since."""
        taken_back = {file for path, file in self.server.removed if not is_hidden(path)}
        return {
            file: path
            for path, file, *_ in self.server.appeared
            if file not in taken_back and path.endswith(".ctl") == control
        }

    def _uploads_of(self, row):
        """The server's files that the journal's file was uploaded as."""
        history = self.store.files[row["id"]]
        if (
            not history.keyed and row["state"] != "absent"
        ):  # it is sent once, and lands even if its intent cannot be written
            return [file for file in self.server.names if _digest(file) == row["sha256"]]
        paths = (posixpath.join(DIRECTORY, path) for path in history.temporaries)
        return [self.server.uploaded[path] for path in paths]

    def _marked(self, decided):
        """An admin's answer may have replaced the mark since."""
        rows = (row for row in self.rows["files"] if row["decided"] in (decided, "admin"))
        return [row for row in rows if decided in self.store.files[row["id"]].marks]

    def _check_exactly_once(self):
        """A copy may be repeated, or be missing, only if the journal marks its file for that."""
        copies, resent, assumed = defaultdict(list), set(), set()
        for file in self._arrivals():
            for id_ in self._ids(file):
                copies[id_].append(file)
        for row in self._marked("resend"):
            was_left = "unconfirmed" in self.store.files[row["id"]].states
            resent.update(self._uploads_of(row)[: None if was_left else -1])
        for row in self._marked("assumeLanded"):
            assumed.update(self._ids(self._uploads_of(row)[-1]))
        for number, caller in enumerate(self.schedule.callers):
            is_acknowledged = any(reply.status == 200 for reply in self.replies_to[number])
            for n in range(len(caller.prefixes)):
                files, record = copies[number, n], f"record {n} of caller {number}"
                for earlier, later in itertools.pairwise(files):
                    if caller.keyed or self.choice != "resend":
                        assert earlier in resent, f"{record} reached the partner twice"
                    assert self.server.was_untraceable(earlier, self._landed_at(later)), (
                        f"{record} reached the partner twice, although its file could be found"
                    )
                    self.records_excepted["repeated"] += caller.keyed
                if is_acknowledged and not files:
                    assert (number, n) in assumed, f"{record} was lost"
                    self.records_excepted["lost"] += caller.keyed

    def _check_replies(self, number, replies):
        ids = {reply.body["id"] for reply in replies if "id" in reply.body}
        assert len(ids) <= 1, f"the answers to one key have several ids: {replies}"
        landed = [reply for reply in replies if reply.status == 200]
        firsts = [reply for reply in landed if "idempotent-replayed" not in reply.headers]
        assert len(firsts) <= 1, "a repeat's answer is not marked as replayed"
        for reply in replies:
            if reply.status == 200:
                self._check_acknowledged(number, reply)
            elif reply.status == 409:
                self._check_superseded(number, reply)
            elif reply.status == 408:
                assert any(s.kind == "pause" and s.fired for s in self.schedule.strikes), reply
            else:
                assert reply.status in (429, 503), reply
                assert "retry-after" in reply.headers
                may_need_admin = self.choice == "fail" or self.server.forbidden
                assert reply.body["cause"] != "unconfirmed" or may_need_admin, reply

    def _check_superseded(self, number, reply):
        """The one 409: with `ifExists: replace`, a file that was sent later has the name."""
        assert reply.body["cause"] == "superseded", f"a repeat got 409: {reply}"
        callers = self.schedule.callers
        others = {batch for file in self._arrivals() for batch, _ in self._ids(file)} - {number}
        assert any(
            callers[other].name == callers[number].name
            and self.attempts[other][-1] >= self.attempts[number][0] - 0.2
            for other in others
        ), "superseded by no later file"

    def _check_acknowledged(self, number, reply):
        """At the moment of the 200, each of its files had landed, and together they hold it all."""
        moment, found = reply.sent + reply.seconds + 1e-9, []
        assumed = {_digest(f): f for r in self._marked("assumeLanded") for f in self._uploads_of(r)}
        for path, share in zip(reply.paths(), reply.body["files"], strict=True):
            there = [
                file
                for file, at in self._arrivals().items()
                if (at, _digest(file)) == (path, share["sha256"])
                and self._landed_at(file) <= moment
            ]
            file = there[0] if there else assumed.get(share["sha256"])
            assert file, f"acknowledged, but not under its final name: {reply}"
            assert share["bytes"] == len(file.data)
            own = [record for record in self._read(file) if record["batch"] == number]
            assert self.settings.get("format") == "file" or share["records"] == len(own), reply
            for record in own:
                prefix = self.schedule.callers[number].prefixes[record["n"]]
                assert posixpath.dirname(path) + "/" == f"{DIRECTORY}/{prefix}"
            found += own
            if "controlFile" in self.settings and not self._may_lack_control_file(share):
                controls = self._controls_of(path, file)
                assert any(self._landed_at(each) <= moment for each in controls), (
                    "acknowledged before its control file"
                )
        assert self.settings.get("format") == "file" or reply.body["records"] == len(
            self.sent[number]
        )
        if self._marked("resend"):  # an uploader may since have reported the first copy
            found = {record["n"]: record for record in found}.values()
        assert sorted(found, key=lambda record: record["n"]) == self.sent[number], (
            f"a 200 does not list each record once: {reply}"
        )

    def _may_lack_control_file(self, share):
        """If that was assumed to have landed, or an admin answered after a replacement."""
        rows = [row for row in self.rows["files"] if row["path"] == share["path"]]
        newest = max((row["turn"] or 0 for row in rows if row["state"] != "absent"), default=0)
        return any(
            row["decided"] == "assumeLanded"
            or (row["decided"] == "admin" and (row["turn"] or 0) < newest)
            for row in rows
            if row["sha256"] == share["sha256"]
        )

    def _landed_at(self, file):
        return next(at for at, path in self.server.names[file] if path and not is_hidden(path))

    def _controls_of(self, path, file):
        wanted = f"{path.removeprefix(DIRECTORY + '/')} {_digest(file)}".encode()
        return [each for each in self._arrivals(control=True) if each.data == wanted]

    def _check_control_files(self):
        """A second control file could load the data twice, so the journal must mark it too."""
        marked = {row["sha256"] for row in self.rows["files"] if row["decided"]}
        described = set()
        for file, path in self._arrivals().items():
            controls = self._controls_of(path, file)
            described.update(controls)
            assert len(controls) <= 1 or _digest(file) in marked, "a control file landed twice"
        for control in self._arrivals(control=True).keys() - described:
            assert control.data.split()[-1].decode() in marked, "a control file has no data file"

    def _check_numbers(self):
        if "fileName" in self.settings:
            holders = defaultdict(set)
            for path, file, *_ in self.server.appeared:
                if not path.endswith(".ctl"):
                    holders[posixpath.basename(path)].add(tuple(self._ids(file)))
            assert all(len(each) == 1 for each in holders.values()), "two files have one number"

    def _check_names(self):
        """What was acknowledged stays until it is taken or replaced, beside its control file."""
        visible = self.server.visible()
        for path, file in visible.items():
            if control := visible.get(f"{path}.ctl"):
                assert control.data.endswith(_digest(file).encode()), "another file's control file"
        paths = {path for reply in self.replies for path in reply.paths()}
        missing = paths - self.server.delivered().keys()
        assert not missing or self._marked("assumeLanded"), f"acknowledged, and gone: {missing}"

    def _check_marks(self):
        """`ifUnconfirmed` decides a keyed file only if it was then under neither of its names."""
        arrivals = self._arrivals() | self._arrivals(control=True)
        for row in self.rows["files"]:
            if not row["decided"]:
                continue
            # `assumeLanded` resends if something other than the rename can have taken the file.
            allowed = {self.choice, "admin" if self.choice == "fail" else "resend"}
            assert row["decided"] in allowed | (
                {"fail", "admin"} if self.server.forbidden else set()
            ), row
            history = self.store.files[row["id"]]
            if not history.keyed:
                continue
            kind, files = "file", self._uploads_of(row)[:1]
            if history.decided_on_control:
                kind, files = "control file", self.server.control_uploads(row["sha256"])
            lost = [file for file in files if self.server.was_untraceable(file, history.decided_at)]
            assert lost, f"ifUnconfirmed decided for a file that could be found: {row}"
            self.exceptions[row["decided"], kind, lost[-1] in arrivals] += 1

    def _check_journal_files(self):
        arrivals, listed = self._arrivals(), set()
        for row in self.rows["files"]:
            assert row["state"] != "open", f"an intent was left open: {row}"
            assert row["owner"] is None
            uploads = self._uploads_of(row)
            arrived = [file for file in uploads if file in arrivals]
            listed.update(arrived)
            for file in arrived:
                stored = f"{DIRECTORY}/{row['path']}", row["bytes"], row["sha256"]
                assert stored == (arrivals[file], len(file.data), _digest(file)), row
            if row["state"] in ("landed", "incomplete"):
                assert arrived or row["decided"] == "assumeLanded", f"never landed: {row}"
            elif row["state"] == "absent":
                assert not arrived or row["decided"] == "resend", f"it has landed: {row}"
        listed = {(arrivals[file], _digest(file)) for file in listed}
        for file, path in arrivals.items():
            is_keyed = any(self.schedule.callers[batch].keyed for batch, _ in self._ids(file))
            may_be_missed = not is_keyed and self.cluster.troubles
            assert (path, _digest(file)) in listed or may_be_missed, f"the journal lacks {path}"

    def _check_journal_deliveries(self):
        arrived = {id_ for file in self._arrivals() for id_ in self._ids(file)}
        by_caller = defaultdict(list)
        for row in self.rows["deliveries"]:
            assert (row["owner"], row["state"] == "landing") == (None, False), f"unfinished: {row}"
            by_caller[int(row["request_id"].removeprefix("caller-"))].append(row)
        for number, caller in enumerate(self.schedule.callers):
            rows, is_whole = (
                by_caller[number],
                all((number, r["n"]) in arrived for r in self.sent[number]),
            )
            assert len(rows) <= 1, f"one key has several deliveries: {rows}"
            acknowledged = [reply for reply in self.replies_to[number] if reply.status == 200]
            if acknowledged and (caller.keyed or not self.cluster.troubles):
                wanted = [(int(acknowledged[0].body["id"], 16), "landed")]
                assert [(row["id"], row["state"]) for row in rows] == wanted, rows
            for row in rows:
                if row["state"] == "landed":
                    assert is_whole or self._marked("assumeLanded"), f"not all has landed: {row}"
                elif row["state"] == "failed" and "controlFile" not in self.settings:
                    assert not is_whole, f"failed, although all has landed: {row}"

    def _check_takeovers(self):
        """The 30 s count from the kill, or from the end of a later fault that is in their way."""
        for lease, replica in self.store.leases.items():
            if replica.killed_at is not None:
                ended = self.store.lease_ends.get(lease, now())
                calm = max(end for start, end in self.cluster.troubles if start <= ended)
                assert ended <= calm + TAKEOVER_SECS, "a dead owner's claims were kept too long"

    def _ids(self, file):
        return [(record["batch"], record["n"]) for record in self._read(file)]

    def _read(self, file):
        if file not in self._records:
            try:
                self._records[file] = self._decode(bytes(file.data))
            except Exception as error:
                raise AssertionError("a damaged file is under a final name") from error
        return self._records[file]

    def _decode(self, data):
        data = gzip.decompress(data) if self.settings.get("compression") == "gzip" else data
        match self.settings.get("format"):
            case "json":
                return json.loads(data)
            case "parquet":
                return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pylist()
            case "csv":
                rows = csv.DictReader(io.StringIO(data.decode()))
                return [row | {"batch": int(row["batch"]), "n": int(row["n"])} for row in rows]
        return [json.loads(line) for line in data.splitlines()]
