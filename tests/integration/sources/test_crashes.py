"""kill -9 and cut connections at random moments, while files come, grow, change and go."""

import itertools
import os
import random
import threading
import time
from contextlib import suppress

import pytest

from tests.integration.sources.rig import ONLY_OPENSSH, Rig
from tests.support.files import landed_records
from tests.support.ftp_servers import Vsftpd
from tests.support.programs import wait_until
from tests.support.receiver import Receiver, Response

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("CRASH_SEED", "1"))
KILLS = int(os.environ.get("CRASH_KILLS", "3"))


class Partner:
    """Changes the files of one folder, and knows which lines must arrive."""

    left_alone = 0.2
    """The share of changes that add a file which is never touched again."""

    def __init__(self, rig, name, chance):
        self.rig, self.name, self.chance = rig, name, chance
        self.written = set()
        self.lives = []
        """The lines of each file, from its creation or truncation to the next."""
        self.excused = set()
        """The lines that the partner itself destroyed."""
        self._now = {}
        self._serials = itertools.count()
        self.folder = rig.put(f"{name}/first", "").parent

    def act(self):
        name = f"{self.name}/file {self.chance.randrange(6)}"
        if self.chance.random() < self.left_alone:
            name = f"{self.name}/once {next(self._serials)}"
        actions = [self._append] * 5 + [self._replace, self._truncate, self._remove]
        action = self.chance.choice(actions) if (self.rig.folder / name).exists() else self._add
        with suppress(FileNotFoundError):
            action(name)

    @property
    def owed(self):
        return self.written - self.excused

    def _lines(self, name, short=False):
        count = 1 if short else self.chance.choice([1] * 30 + [20] * 10 + [700])
        pad = "x" * (10 if short else self.chance.choice([10, 10, 2000]))
        lines = [f"<{self.name} {next(self._serials):09} {pad}>" for _ in range(count)]
        self.written.update(lines)
        self._now[name] += lines
        return "".join(line + "\n" for line in lines).encode()

    def _begin(self, name):
        self._now[name] = []
        self.lives.append(self._now[name])

    def _add(self, name):
        self._begin(name)
        self.rig.put(name, self._lines(name), modified=None)

    def _replace(self, name):
        self.excused.update(self._now[name])
        self._add(name)

    def _remove(self, name):
        (self.rig.folder / name).unlink()
        self.excused.update(self._now[name])

    def _truncate(self, name):
        with (self.rig.folder / name).open("r+b") as file:
            self.excused.update(self._now[name])
            self._begin(name)
            file.truncate()
        self._append(name)

    def _append(self, name, short=False):
        path, before = self.rig.folder / name, len(self._now[name])
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            self._write(file, self._lines(name, short))
        if not path.exists():  # nothing can save what is written to a file that was just removed
            self.excused.update(self._now[name][before:])

    def _write(self, file, data):
        file.write(data)


class Uploader(Partner):
    """Appends a short line within one page, as a longer write can be seen half done."""

    def _append(self, name):
        if (self.rig.folder / name).stat().st_size % 4096 < 4000:
            super()._append(name, short=True)


class Logger(Partner):
    """Stops in the middle of lines."""

    left_alone = 0.02

    def _write(self, file, data):
        cut = self.chance.randrange(len(data))
        file.write(data[:cut])
        time.sleep(0.01)
        file.write(data[cut:])


@ONLY_OPENSSH
def test_no_line_is_lost_or_torn(server, openssh, running, relay_to, start_service, tmp_path):
    chance, lines = random.Random(SEED), []
    faults = [Response(503), Response(None)]

    def answer(post):
        say = chance.choice(faults + [Response()] * 20)
        if say.status == 200:
            lines.extend(record["_raw"] for record in post.records)
        return say

    receiver = running(Receiver(usual=answer))
    ssh, ftp = (
        Rig(server, receiver, tmp_path),
        Rig(running(Vsftpd(tls="explicit")), receiver, tmp_path),
    )
    relays = {rig: relay_to(rig.server) for rig in (ssh, ftp)} | {"sink": relay_to(openssh)}
    plans = {
        Logger(ssh, "ssh-tail", chance): {"mode": "tail", "destination": "patient"},
        Logger(ftp, "ftp-tail", chance): {"mode": "tail", "destination": "patient"},
        Logger(ssh, "set-back", chance): {"mode": "tail"},
        Uploader(ssh, "ssh-delete", chance): {"afterRead": "delete"},
        Uploader(ftp, "ftp-move", chance): {"afterRead": {"moveTo": f"{ftp.remote}/done"}},
        Uploader(ssh, "to-sftp", chance): {"afterRead": "delete", "destination": "sftp"},
    }
    config = ssh.config() | {"sources": []}
    config["destinations"].append(ssh.destination | {"id": "patient", "retryForSecs": 600})
    config["destinations"].append(
        openssh.settings(id="sftp", port=relays["sink"].port, fileIntervalSecs=5)
    )
    for partner, plan in plans.items():
        rig, name = partner.rig, partner.name
        usual = {"paths": [f"{rig.remote}/{name}"], "format": "text", "readAheadBytes": "1 MiB"}
        config["sources"] += rig.config(id=name, port=relays[rig].port, **usual, **plan)["sources"]

    calm = threading.Event()

    def keep_changing():
        while not calm.wait(0.005):
            chance.choice(list(plans)).act()

    service = start_service(config)
    (writer := threading.Thread(target=keep_changing)).start()
    try:
        for _ in range(KILLS):
            before = len(lines)
            wait_until(lambda before=before: len(lines) > before)
            for _ in range(3):
                time.sleep(chance.uniform(0, 0.5))
                chance.choice(list(relays.values())).cut()
            service.restart()
    finally:
        calm.set()
        writer.join()
    faults.clear()

    uploaders = [partner for partner in plans if isinstance(partner, Uploader)]
    wait_until(lambda: not any(any(u.folder.iterdir()) for u in uploaders), 90, what="removal")
    landed = {record["_raw"] for record in landed_records(openssh.directory)}
    owed = set().union(*(partner.owed for partner in plans))
    with suppress(AssertionError):
        wait_until(lambda: owed <= landed.union(lines), 60)
    arrived = landed.union(lines)
    assert sorted(line[:24] for line in owed - arrived) == []
    assert arrived <= set().union(*(partner.written for partner in plans))
    # A batch may overtake one that was given up, and the partner may then destroy the latter.
    ordered = [partner for partner, plan in plans.items() if plan.get("destination") == "patient"]
    for life in (life for partner in ordered for life in partner.lives):
        seen = [line in arrived for line in life]
        assert seen == sorted(seen, reverse=True), "a tailed file has a gap"
    assert '"level": "error"' not in service.logs
    print(f"{len(owed)} lines owed, {len(arrived)} arrived, {len(lines) - len(set(lines))} repeats")
