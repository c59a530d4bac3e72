"""Checks promise 8, and the times of the runs, against the simulated server's own history."""

import itertools
import math
import posixpath
from collections import defaultdict
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from tests.simulation.disk import DIRECTORY
from tests.simulation.tier.checker import TierChecker
from tests.simulation.virtual_time import now

ZONE = ZoneInfo("Europe/Berlin")
_LEASE_RENEWAL_SECS = 3.2


def scheduled_times(cron, start, end):
    """By seconds since 1970, the local time of each run. It walks the clock second by second."""
    found, shown = {}, datetime.fromtimestamp(start, ZONE).replace(tzinfo=None)
    for moment in range(int(start) + 1, int(end) + 1):
        local = datetime.fromtimestamp(moment, ZONE)
        while not local.fold and shown < local.replace(tzinfo=None):  # also what a change skips
            if cron.matches(shown := shown + timedelta(seconds=1)):
                found[moment] = shown
        shown = max(shown, local.replace(tzinfo=None, fold=0))
    return found


class QueueChecker(TierChecker):
    """`cancels` has, by caller, whether a cancel worked, or None if it got no answer."""

    def __init__(self, cluster, schedule, logs):
        super().__init__(cluster, schedule, logs)
        self.cancels = {}

    def has_path(self, path):
        return any(at == f"{DIRECTORY}/{path}" for at, *_ in self.server.appeared)

    def files_by_time(self):
        """The callers whose records each scheduled time's files have."""
        found = defaultdict(set)
        for file, path in self._arrivals().items():
            found[posixpath.basename(path)[:15]].update(batch for batch, _ in self._ids(file))
        return dict(found)

    def check_end(self):
        self.rows = {table: self.store.rows(table) for table in ("deliveries", "files", "shares")}
        self.deliveries = {}
        for row in self.rows["deliveries"]:
            number = int(row["request_id"].removeprefix("caller-"))
            assert self.deliveries.setdefault(number, row) is row, "a key has two deliveries"
        self.marks = {mark for file in self.store.files.values() for mark in file.marks}
        self.copies = defaultdict(list)
        for file in self._arrivals():
            for id_ in self._ids(file):
                self.copies[id_].append(file)
        for number in range(len(self.schedule.callers)):
            self._check_caller(number)
        self._check_order()
        self._check_counter()
        self._check_control_files()
        if self.schedule.cron:
            self._check_runs()
        assert all(closed for _, _, closed, _ in self.server.appeared), "a file was unfinished"
        assert not self.server.replaced, "a file was replaced"
        [queue] = self.store.rows("queues")
        assert [queue[name] for name in ("deliveries", "bytes", "stored")] == [0, 0, 0], queue
        assert not self.store.rows("queue_blocks"), "content stays after it has landed"

    def _check_caller(self, number):
        replies, row = self.replies_to[number], self.deliveries.get(number)
        state = row and row["state"]
        assert state in (None, "landed", "cancelled"), row
        assert (state == "cancelled") == self.cancels.get(number, False) or self.cancels[
            number
        ] is None
        for reply in replies:
            if reply.status in (200, 202, 409):
                assert row, "a batch that got a 202 was lost"
                assert int(reply.body["id"], 16) == row["id"], reply
                assert reply.status != 409 or state == "cancelled", reply
            else:
                assert (reply.status, "retry-after" in reply.headers) == (503, True), reply
        firsts = [r for r in replies if r.status == 202 and "idempotent-replayed" not in r.headers]
        assert len(firsts) <= 1, "a repeat's answer is not marked as replayed"
        for record in self.sent[number]:
            self._check_record(number, record, row)
        is_split = "maxObjectBytes" in self.settings
        if state == "landed" and not (is_split or self.marks & {"resend", "assumeLanded"}):
            files = {
                file for record in self.sent[number] for file in self.copies[number, record["n"]]
            }
            prefixes = set(self.schedule.callers[number].prefixes)
            assert len(files) == len(prefixes), "a batch is not in exactly one file for each prefix"

    def _check_record(self, number, record, delivery):
        """A copy may be repeated, or be missing, only if the journal marks its file for that."""
        files, name = self.copies[number, record["n"]], f"record {record['n']} of caller {number}"
        assert delivery or not files, f"{name} landed, and is not in the journal"
        if not delivery:
            return
        own = {s["file"] for s in self.rows["shares"] if s["delivery"] == delivery["id"]}
        rows = [row for row in self.rows["files"] if row["id"] in own]
        marks = {mark for row in rows for mark in self.store.files[row["id"]].marks}
        for earlier, later in itertools.pairwise(files):
            assert "resend" in marks, f"{name} reached the partner twice"
            assert self.server.was_untraceable(earlier, self._landed_at(later)), (
                f"{name} reached the partner twice, although its file could be found"
            )
            self.records_excepted["repeated"] += 1
        if delivery["state"] == "landed" and not files:
            assert "assumeLanded" in marks, f"{name} was lost"
            self.records_excepted["lost"] += 1
        for file in files:
            path = self._arrivals()[file].removeprefix(DIRECTORY + "/")
            assert record in self._read(file)
            assert path.startswith(self.schedule.callers[number].prefixes[record["n"]])
            assert path in {row["path"] for row in rows} or "resend" in marks, (
                f"{name} is in a file that its delivery, {delivery['state']}, does not list"
            )

    def _check_order(self):
        """Under each prefix, records first arrive in the order in which they were queued."""
        order = {id_: index for index, id_ in enumerate(self.store.stored)}
        by_folder = defaultdict(dict)
        for file, path in self._arrivals().items():
            for number, n in self._ids(file):
                by_folder[posixpath.dirname(path)][order[self.deliveries[number]["id"]], n] = None
        for records in by_folder.values():
            assert list(records) == sorted(records), "records are out of order"

    def _check_counter(self):
        """A file that is made again, after a cancel or a doubt, keeps its number."""
        holders = defaultdict(list)
        for file, path in self._arrivals().items():
            holders[int(path[-4:])].append((posixpath.dirname(path), file))
        for files in holders.values():
            is_resent = "resend" in self.marks and len({folder for folder, _ in files}) == 1
            assert len(files) == 1 or is_resent, "two files have one number"
        if not (self.cancels or self.marks - {None}):
            assert sorted(holders) == [*range(1, len(holders) + 1)], "the counter has a gap"

    def _check_control_files(self):
        if "controlFile" in self.settings and not self.marks - {None}:
            super()._check_control_files()
            for file, path in self._arrivals().items():
                assert self._controls_of(path, file), f"{path} has no control file"

    def _check_runs(self):
        start, runs = self.schedule.start, self.store.runs
        times = scheduled_times(self.schedule.cron, start, start + now())
        started = [time for _, time in runs]
        assert len(set(started)) == len(started), "a scheduled time ran twice"
        assert set(started) <= times.keys(), "a run has a time that is not scheduled"
        assert all(start + at >= time - 1e-5 for at, time in runs), "a run started early"
        names = {f"{times[time]:%Y%m%d-%H%M%S}": time for time in started}
        for name, callers in self.files_by_time().items():
            assert name in names, f"the file {name} belongs to no run"
            for number in callers if not self.marks - {None} else ():
                self._check_is_in_its_run(self.deliveries[number]["id"], names[name] - start)
        if self.settings["queue"].get("whenEmpty") == "send" and not self.marks - {None}:
            self._check_every_time_has_a_file(times, names)
        is_gathered = not self.settings.keys() & {"maxObjectBytes", "filePerBatch"}
        if is_gathered and self.settings.get("format") != "file" and "resend" not in self.marks:
            files = [path[:-5] for path in self._arrivals().values()]
            assert len(set(files)) == len(files), "a run has two files for one prefix"

    def _check_is_in_its_run(self, delivery, time):
        """That is the first after it was stored. A clock that was set back is found within 3 s."""
        stored, start = self.store.stored[delivery], self.schedule.start
        slack = _LEASE_RENEWAL_SECS if self.schedule.clock_errors else 1e-5
        slack = math.inf if self.schedule.clock_errors and self.cluster.troubles else slack
        assert stored < time + slack, "a batch is in a run from before it was stored"
        assert not any(stored + 1e-5 < t - start < time for _, t in self.store.runs), (
            "a batch has missed its run"
        )

    def _check_every_time_has_a_file(self, times, names):
        """Only a time that passed during a fault may be left to the next."""
        start, files = self.schedule.start, self.files_by_time()
        for time, following in itertools.pairwise(times):
            if time not in names.values():
                troubles = self.cluster.troubles
                assert any(
                    a <= following - start and time - start <= b + 60 for a, b in troubles
                ), "a scheduled time did not run"
        assert not times or max(names.values()) >= max(times) - 20, "a missed time was not made up"
        assert self.cancels or names.keys() == files.keys(), "a run has no file"
