"""Three replicas behind HAProxy, with OpenSSH and one journal, and the faults that strike them."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.deploy.exactly_once.callers import DESTINATIONS
from tests.deploy.exactly_once.replica import Replica
from tests.deploy.tier import TOKEN, HAProxy
from tests.support.openssh import OpenSSH
from tests.support.postgresql import PostgreSql
from tests.support.programs import wait_until
from tests.support.relay import Relay

SERVER_ROUND_TRIP_SECS = 0.08
DATABASE_ROUND_TRIP_SECS = 0.004


class Cluster:
    """`start` enters a context for as long as the cluster runs. `database` is None on SQLite."""

    def __init__(self, start, storage, lease_secs):
        self.server = start(OpenSSH())
        self.database = start(PostgreSql()) if storage == "postgresql" else None
        self._past_the_lease = 1.4 * lease_secs
        for name in DESTINATIONS:
            (self.server.directory / name).mkdir()
        replicas = [self._new_replica(start, lease_secs) for _ in range(3)]
        with ThreadPoolExecutor() as threads:  # they race to create the tables
            self.balancer = start(HAProxy(list(threads.map(start, replicas))))
        self.replicas = self.balancer.replicas

    def _new_replica(self, start, lease_secs):
        server_link, database_link = start(Relay(self.server.port)), None
        server_link.delay(SERVER_ROUND_TRIP_SECS)
        shared = self.server.settings(port=server_link.port, retryForSecs=2, stallAfterSecs=15)
        destinations = [
            shared | own | {"id": name, "directory": str(self.server.directory / name)}
            for name, own in DESTINATIONS.items()
        ]
        config = {"tokens": [{"name": "tests", "token": "TOKEN"}], "destinations": destinations}
        environment = {"TOKEN": TOKEN}
        if self.database:
            database_link = start(Relay(self.database.port))
            database_link.delay(DATABASE_ROUND_TRIP_SECS)
            ports = f":{self.database.port}/", f":{database_link.port}/"
            config["database"], environment["URL"] = "URL", self.database.url.replace(*ports)
        else:
            config["stateDir"] = str(self.server.folder / "journal")
        return Replica(config, environment, lease_secs, server_link, database_link)

    def await_upload(self, name):
        """Waits a moment for the replica to talk to the server, which it may have no cause to."""
        link = self.replicas[name].server_link
        before = link.sent
        with suppress(AssertionError):
            wait_until(lambda: link.sent > before, 3)

    def kill(self, replica):
        replica.restart()

    def kill_and_deliver_late(self, replica):
        """Its last requests, perhaps a rename, reach the server after the takeover."""
        replica.server_link.freeze(new_connections=False)
        time.sleep(SERVER_ROUND_TRIP_SECS)
        replica.restart()
        time.sleep(self._past_the_lease)
        replica.server_link.thaw()

    def pause(self, replica):
        replica.process.send_signal(signal.SIGSTOP)
        time.sleep(self._past_the_lease)
        replica.process.send_signal(signal.SIGCONT)

    def cut_server_link(self, replica):
        replica.server_link.cut()

    def lose_server(self, replica):
        """For longer than `retryForSecs`, so that batches fail when part of them has landed."""
        replica.server_link.refuse()
        replica.server_link.cut()
        time.sleep(3)
        replica.server_link.accept()

    def cut_database_link(self, replica):
        """During a transaction, whose commit may or may not get through."""
        link = replica.database_link
        link.delay(0.04)
        time.sleep(0.3)
        link.cut()
        link.delay(DATABASE_ROUND_TRIP_SECS)

    def lose_database(self, replica):
        """It goes on uploading while its lease expires."""
        replica.database_link.freeze()
        time.sleep(self._past_the_lease)
        replica.database_link.thaw()

    def restart_database(self, _):
        self.database.shut_down()
        self.database.start()

    def crash_database(self, _):
        self.database.restart()
