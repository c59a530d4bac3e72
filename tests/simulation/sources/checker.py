"""Compares what the partner uploaded with every file that the destination's server has held."""

import json
import math
import posixpath
from collections import Counter, defaultdict

from tests.simulation.disk import DIRECTORY
from tests.simulation.sources.machine import OUTBOX
from tests.simulation.sources.partner import CONTROL_FOLDER, record_of

DONE_FOLDER = "/done"


class SourceChecker:
    """Watches one run. The partner adds to `uploads`.

    Each good upload delivers each of its records once. One that the partner has replaced may
    deliver only some, since the source may not have got to it. A bad one delivers none.
    """

    def __init__(self, machine, schedule, logs):
        self.cluster, self.server, self.schedule = machine, machine.server, schedule
        self.logs = logs
        self.uploads = []
        self._ids = {}  # by file

    def copies(self):
        """How often each record has landed, even in a file that was later removed."""
        return Counter(id_ for file in self._landed() for id_ in self._read(file))

    def has_arrived(self):
        return not self._least() - self.copies()

    def check_end(self):
        copies, most = self.copies(), self._most()
        self._check_failed_files()
        assert not copies - most, f"records were repeated: {sorted(copies - most)}"
        assert self.has_arrived(), f"records were lost: {sorted(self._least() - copies)}"
        for _, _, closed, _ in self.server.appeared:
            assert closed, "an unfinished file was visible"
        if self.schedule.mode == "relay":
            self._check_relayed_files()
        self._check_partner_server()

    def _good(self):
        return [upload for upload in self.uploads if not upload.is_bad]

    def _least(self):
        return self._count(upload for upload in self._good() if not upload.replaced_by)

    def _most(self):
        """With `skipIdentical`, a file that a fault cut short has not been delivered.

        So if the partner has replaced it, a copy under another name is delivered whole.
        """
        uploads = self._good()
        if not (self.schedule.source.get("skipIdentical") and self.cluster.last_trouble()):
            return self._count(uploads)
        gone = [each for each in uploads if each.replaced_by and each.replaced_by.data != each.data]
        copies = self._count(each for each in uploads if each not in gone)
        return copies + Counter(id_ for each in gone for id_ in each.ids)

    def _count(self, uploads):
        if self.schedule.source.get("skipIdentical"):
            uploads = {upload.data: upload for upload in uploads}.values()
        return Counter(id_ for upload in uploads for id_ in upload.ids)

    def _check_failed_files(self):
        """No record is sent before the partner has uploaded it in a good file."""
        uploaded = {id_: each.time for each in reversed(self._good()) for id_ in each.ids}
        for file in self._landed():
            opened = self.server.names[file][0][0]
            early = [id_ for id_ in self._read(file) if opened < uploaded.get(id_, math.inf)]
            assert not early, f"records of a failed file were delivered: {early}"

    def _check_relayed_files(self):
        """Each has its bytes and its name, and a name ends up with the partner's last file."""
        versions = defaultdict(list)
        for upload in self.uploads:
            versions[DIRECTORY + upload.path.removeprefix(OUTBOX)].append(upload.data)
        for file, path in self._landed().items():
            assert file.data in versions[path], f"{path} is not a file that the partner uploaded"
        if not self.schedule.source.get("skipIdentical"):
            held = {path: file.data for path, file in self.server.visible().items()}
            for path, contents in versions.items():
                assert held.get(path) == contents[-1], f"{path} is not the partner's last file"

    def _check_partner_server(self):
        """`afterRead` has taken each delivered file away, and no other."""
        server, action = self.cluster.partner_server, self.schedule.source.get("afterRead", "keep")
        if action == "keep":
            assert not server.removed, "a file was deleted"
            return
        files = {p: bytes(f.data) for p, f in server.files.items() if CONTROL_FOLDER not in p}
        left = {data for path, data in files.items() if path.startswith(OUTBOX)}
        current = [upload for upload in self.uploads if not upload.replaced_by]
        failed = {upload.data for upload in current if upload.is_bad}
        assert failed <= left, "a failed file was removed"
        stayed = left - {upload.data for upload in self.uploads if upload.is_bad}
        assert not stayed, f"a delivered file stayed: {[p for p in files if files[p] in stayed]}"
        if action != "delete":
            moved = {d for path, d in files.items() if posixpath.dirname(path) == DONE_FOLDER}
            assert {each.data for each in current} - failed <= moved, "a file was not moved"

    def _landed(self):
        return {file: path for path, file, *_ in self.server.appeared if not path.endswith(".ctl")}

    def _read(self, file):
        if file not in self._ids:
            records = [json.loads(line) for line in file.data.splitlines()]
            assert all(each == record_of(each["id"]) for each in records), "a record was changed"
            self._ids[file] = [record["id"] for record in records]
        return self._ids[file]
