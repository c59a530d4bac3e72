"""Sends keyed requests through a list of faults, and checks that each landed exactly once."""

import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.deploy.exactly_once.callers import Callers
from tests.deploy.exactly_once.checks import compare, visible_paths
from tests.deploy.exactly_once.cluster import SERVER_ROUND_TRIP_SECS, Cluster
from tests.support.programs import wait_until

WEIGHTS = {"kill": 20, "kill_and_deliver_late": 4, "pause": 9}
WEIGHTS |= {"cut_server_link": 20, "lose_server": 10}
WEIGHTS |= {"cut_database_link": 20, "lose_database": 4, "restart_database": 6, "crash_database": 7}
"""Each is a method of `Cluster`, which causes the fault and mends it."""
_OF_THE_DATABASE = ("restart_database", "crash_database")
_REQUESTS_PER_SECOND = 8


def kinds_of_fault(storage):
    return [name for name in WEIGHTS if storage == "postgresql" or "database" not in name]


def run(faults, storage, lease_secs, seed=1, tell=lambda _: None, *, time_a_takeover=False):
    """Gives a summary. Raises if a promise was broken."""
    with ExitStack() as stack:
        cluster = Cluster(stack.enter_context, storage, lease_secs)
        callers, inbox = Callers(cluster.balancer.url, seed), cluster.server.directory
        stack.callback(callers.client.close)
        try:
            takeover_secs = _time_a_takeover(cluster, callers) if time_a_takeover else None
            with _watching(inbox) as ever_seen, callers.running(_REQUESTS_PER_SECOND):
                hits = _strike(cluster, faults, random.Random(seed), tell)
            answers = dict(callers.answers.most_common())
            callers.repeat_all()
            deliveries = _list_deliveries(cluster.replicas["a"].url, callers.client)
            totals = compare(inbox, callers.requests, deliveries, ever_seen)
            logs = "".join(replica.logs for replica in cluster.replicas.values())
            errors = [line for line in logs.splitlines() if '"level": "error"' in line]
            assert not errors, errors[:5]
        except AssertionError as error:
            folder = Path(tempfile.mkdtemp(prefix="sftpost-logs-"))
            for name, replica in cluster.replicas.items():
                shutil.copy(replica.log_file, folder / name)
            error.add_note(f"The replicas' logs are in {folder}.")
            raise
    return {
        "faults": dict(Counter(faults)),
        "faults that met a request in progress": hits,
        **totals,
        "responses": answers,
        "leases lost by a live replica": logs.count("another process has taken over"),
        "seconds from kill -9 to a repeat's 200": takeover_secs,
    }


def _time_a_takeover(cluster, callers):
    """Kills a replica between a file's rename and its control file, and leaves it dead."""
    replica, request = cluster.replicas["a"], callers.new("numbered")
    replica.server_link.delay(0.2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(callers.send, request, 60, replica.url)
        wait_until(lambda: visible_paths(cluster.server.directory), what="the first file")
        replica.kill()
    killed = time.monotonic()
    callers.deliver(request)
    seconds = time.monotonic() - killed
    replica.server_link.delay(SERVER_ROUND_TRIP_SECS)
    replica.start()
    return round(seconds, 1)


def _strike(cluster, faults, chance, tell):
    """Faults overlap, but one replica is always left alone. Counts those that met a request."""

    def strike(fault, name, delay):
        cluster.await_upload(name)
        time.sleep(delay)
        is_busy = cluster.balancer.state(name)["scur"] != "0"
        getattr(cluster, fault)(cluster.replicas[name])
        return is_busy

    strikes, latest = [], {}

    def busy(targets):
        return {
            name: latest[name] for name in targets if name in latest and not latest[name].done()
        }

    with ThreadPoolExecutor(3) as threads:
        for count, fault in enumerate(faults, 1):
            is_shared = fault in _OF_THE_DATABASE
            targets, most = (["database"], 1) if is_shared else (cluster.replicas, 2)
            if len(running := busy(targets)) >= most:
                wait(running.values(), return_when=FIRST_COMPLETED)
            time.sleep(chance.uniform(0, 1))
            name = chance.choice(sorted(cluster.replicas.keys() - busy(cluster.replicas)))
            delay = chance.uniform(0, 3 * SERVER_ROUND_TRIP_SECS)
            strikes.append(threads.submit(strike, fault, name, delay))
            latest["database" if is_shared else name] = strikes[-1]
            tell(f"{count}: {fault}, aimed at {name}")
    return sum(one.result() for one in strikes)


@contextmanager
def _watching(inbox):
    """Gives every path that a partner would have seen, even if the file is deleted again."""
    seen, stopping = set(), threading.Event()

    def watch():
        while not stopping.wait(0.25):
            seen.update(visible_paths(inbox))

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield seen
        finally:
            stopping.set()
        watcher.result()


def _list_deliveries(url, client):
    deliveries, query = [], {"limit": 100}
    while True:
        response = client.get(f"{url}/v1/deliveries", params=query, timeout=60).raise_for_status()
        if not (page := response.json()["deliveries"]):
            return deliveries
        deliveries += page
        query["before"] = page[-1]["id"]
