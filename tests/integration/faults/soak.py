"""The real process against OpenSSH, through one fault after another.

    python -m tests.integration.faults.soak --faults 500

Kills come in the first third, so that one process lives through the rest and would show a leak.
"""

import argparse
import os
import random
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing

import psutil

from tests.integration.faults.soak_service import WatchedService
from tests.integration.faults.soak_traffic import Traffic
from tests.support.files import temporary_files, temporary_sizes
from tests.support.programs import has_ended, wait_until
from tests.support.relay import Relay
from tests.support.small_disk import SmallDiskOpenSSH

RETRY_SECS = 3
WEIGHTS = {"cut": 36, "freeze": 15, "slow": 15, "restart": 15, "full_disk": 15}
WEIGHTS |= {"outage": 2, "stall": 1, "long_full_disk": 1}
SETTINGS = {
    "id": "partner",
    "holdSecs": 0,
    "stallAfterSecs": 15,
    "retryForSecs": RETRY_SECS,
    "maxObjectBytes": "1 MiB",
    "bufferBytes": "16 MiB",
}
GROWTH = {"allocated MiB": 8, "descriptors": 2, "tasks": 2}
"""Allowed at rest, from halfway through the last process's faults to their end."""


class Soak:
    """Each fault is a method that causes it and mends it."""

    def __init__(self, stack, seed):
        self.chance = random.Random(seed)
        self.server = stack.enter_context(SmallDiskOpenSSH())
        self.relay = stack.enter_context(Relay(self.server.port))
        destination = self.server.settings(port=self.relay.port, **SETTINGS)
        self.service = stack.enter_context(WatchedService({"destinations": [destination]}))
        self.traffic = Traffic(self.service.port, self.server.directory, seed)
        self.totals = Counter()

    def cut(self):
        self.relay.delay(self.chance.choice([0, 0.01, 0.03]))  # widens the gaps between steps
        self._pause(0.1)
        self.relay.cut()
        self.relay.delay(0)

    def freeze(self):
        self.relay.freeze()
        self._pause(0.6)
        self.relay.thaw()

    def stall(self):
        """The frozen connection's requests reach the server late, after the retry's."""
        self._recover()  # after a cut or restart, there may be no connection to freeze yet
        before = self.service.counts()["stalls"]
        self.relay.freeze(new_connections=False)
        wait_until(lambda: self.service.counts()["stalls"] > before, 60, what="a stall")
        self._pause(0.5)
        self.relay.thaw()

    def slow(self):
        self.relay.slow(self.chance.choice([20_000, 500_000]))
        self._pause(0.6)
        self.relay.slow(None)

    def restart(self):
        self.server.restart()

    def outage(self):
        self.server.stop()
        self._await_more("batches.failed")
        self.server.start()

    def full_disk(self, until="failures.server"):
        self.server.fill_disk()
        self._await_more(until)
        self.server.free_disk()

    def long_full_disk(self):
        self.full_disk(until="batches.failed")

    def kill(self):
        self.relay.delay(0.03)
        self._pause(0.2)
        self.totals += self.service.counts()
        server = psutil.Process(self.server.pid)
        psutil.Process(self.service.pid).suspend()  # it begins no session after the listing
        sessions = server.children(recursive=True)  # these may outlive their parents
        self.service.kill()
        self.relay.delay(0)
        self.relay.cut()
        wait_until(
            lambda: all(map(has_ended, sessions)) and not server.children(),
            what="the server's sessions to end",
        )
        left = temporary_files(self.server.directory)
        for path in left:
            os.utime(path, (1e9, 1e9))  # as if orphanAfterSecs had passed
        intents = self._expire_lease()
        swept = [path for path in left if path.name not in intents]
        self.service.start()
        wait_until(lambda: self.service.counts()["last_sweep_timestamp_seconds"], what="the sweep")
        assert not any(path.exists() for path in swept), "the sweep left a temporary file"
        assert len(swept) <= self.service.counts()["orphaned_temp_files_removed"] <= len(left)
        self.totals["swept"] += len(swept)
        wait_until(lambda: not any(path.exists() for path in left), what="the takeover")

    def _expire_lease(self):
        """Saves the wait for it. Returns the open intents, whose files the sweep spares."""
        with closing(sqlite3.connect(self.service.folder / "state/journal.sqlite")) as database:
            with database:
                database.execute("UPDATE sftpost_leases SET expires = 0")
            query = "SELECT intent FROM sftpost_files WHERE state = 'open'"
            return str(database.execute(query).fetchall())

    def suffer(self, faults):
        """A quarter of the faults strike before the service has got over the one before."""
        self._recover()
        settled = True
        with_metrics = 0
        for fault in faults:
            before = self.service.counts() if settled and fault != "kill" else None
            getattr(self, fault)()
            if settled := fault in ("kill", "stall") or self.chance.random() < 0.75:
                self._recover()
                if before:
                    _check_metrics(fault, self.service.counts() - before)
                    with_metrics += 1
        self.totals["checked"] += with_metrics

    def at_rest(self, earlier=None):
        """Checks that nothing is left over once the callers have stopped, and gives the usage."""
        for gauge in ("buffer_bytes", "held_requests", "open_files", "orphaned_temp_files"):
            wait_until(lambda name=gauge: not self.service.counts()[name], what=f"no {gauge}")
        inbox = self.server.directory
        wait_until(lambda: not any(temporary_sizes(inbox)), what="no temporary file with content")
        wait_until(lambda: self.service.counts()["destination_up"], what="the destination to be up")
        assert not self.service.counts()["stalled"]
        usage = self.service.usage()

        def is_flat():
            usage.update(self.service.usage())
            return all(usage[name] <= earlier[name] + more for name, more in GROWTH.items())

        if earlier:  # a connection that is still closing goes away; a leak does not
            wait_until(is_flat, what=("no growth", earlier, usage))
        return usage

    def _recover(self):
        mended = time.monotonic()
        wait_until(lambda: self.traffic.all_served_since(mended), 90, what="recovery")

    def _await_more(self, name):
        before = self.service.counts()[name]
        wait_until(lambda: self.service.counts()[name] > before, 60, what=name)

    def _pause(self, longest):
        time.sleep(self.chance.uniform(0, longest))


def _check_metrics(fault, moved):
    """What one fault, on its own, must do to the counters."""
    causes = {"stall": ["stall", "connection"], "freeze": [], "slow": []}
    allowed = causes.get(fault, ["server" if "disk" in fault else "connection"])
    message = f"after {fault}: {dict(moved)}"
    assert moved["stalls"] == (fault == "stall"), message
    assert moved["failures"] == sum(moved[f"failures.{cause}"] for cause in allowed), message
    assert all(moved[f"retries.{c}"] <= moved[f"failures.{c}"] for c in allowed), message
    assert moved["retries"] == sum(moved[f"retries.{cause}"] for cause in allowed), message
    if fault in ("stall", "outage", "full_disk", "long_full_disk"):
        assert moved[f"retries.{allowed[0]}"], message
    if not allowed:
        assert moved["batches"] == moved["batches.landed"], message


def plan(count, seed):
    chance = random.Random(seed)
    faults = chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    for index in chance.sample(range(count // 3), count // 20):
        faults[index] = "kill"
    return faults


def soak(faults, seed=1, tell=lambda _: None):
    """Runs through the named faults, and gives a summary. Raises if a promise was broken."""
    last_kill = max((index for index, name in enumerate(faults) if name == "kill"), default=0)
    warm = (last_kill + 1 + len(faults)) // 2
    with ExitStack() as stack:
        run, usage = Soak(stack, seed), []
        try:
            for start, end in [(0, warm), (warm, len(faults))]:
                with run.traffic.running():
                    for at in range(start, end, 25):
                        run.suffer(faults[at : min(at + 25, end)])
                        tell(f"{min(at + 25, end)} faults: {run.service.usage()}")
                usage.append(run.at_rest(*usage))
            late = len(temporary_files(run.server.directory))
            run.kill()
            wait_until(lambda: not temporary_files(run.server.directory), what="no temporary file")
            summary = run.traffic.compare()
            assert '"level": "error"' not in run.service.logs
        except AssertionError:
            print(run.service.logs[-6000:])
            raise
        totals = run.totals + run.service.counts()
        assert run.service.terminate() == 0
    halfway, end = usage
    counters = ["stalls", "retries", "failures", "orphaned_temp_files_removed", "swept"]
    return {
        "faults": dict(Counter(faults)),
        "faults with their metrics checked": totals["checked"],
        **summary,
        **{name: int(totals[name]) for name in counters},
        "empty files left for the last sweep": late,
        "at rest, halfway": halfway,
        "at rest, at the end": end,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    faults = plan(arguments.faults, arguments.seed)
    summary = soak(faults, arguments.seed, lambda line: print(line, flush=True))
    for name, value in summary.items():
        print(f"{name}: {value}")
    # Only in a long run have the heap's gaps settled by halfway.
    halfway, end = summary["at rest, halfway"], summary["at rest, at the end"]
    assert end["resident MiB"] <= halfway["resident MiB"] + 24, "the resident size grew"
    print("No acknowledged record was lost, and no partial or temporary file was left.")


if __name__ == "__main__":
    main()
