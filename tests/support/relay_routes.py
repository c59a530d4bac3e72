"""Relays one file from each type of source to each type of destination, in a real process."""

import hashlib
import shutil
import time
from itertools import product
from typing import NamedTuple

from tests.support.hosted import Partner
from tests.support.programs import wait_until

SOURCES = ("sftp", "ftp", "hosted")
DESTINATIONS = ("sftp", "directory", "s3")
ROUTES = list(product(SOURCES, DESTINATIONS))
PATH = "2027/März report.pdf"


class Landed(NamedTuple):
    sha256_by_path: dict
    seconds: float


def sha256_of(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Routes:
    """A source and a destination for each route. `config(routes)` is for `sftpost serve`."""

    def __init__(self, sftp, ftp, s3, folder):
        self._sftp, self._folder, self._partner = sftp, folder, Partner(folder)
        self._servers = {"sftp": sftp, "ftp": ftp}
        self._buckets = {source: s3.new_bucket() for source in SOURCES}

    def config(self, routes):
        return {
            "server": {"port": self._partner.port},
            "stateDir": str(self._folder / "state"),
            "sources": [self._source(*route) for route in routes],
            "destinations": [self._destination(*route) for route in routes],
        }

    def relay(self, service, route, original):
        """Gives `original` to the route's source as `PATH`, and removes it when it has landed."""
        source, destination = route
        name, started = "-".join(route), time.perf_counter()
        if source == "hosted":
            self._partner.username = name
            result = self._partner.sftp("mkdir 2027", f'put "{original}" "{PATH}"')
            assert result.returncode == 0, result.stderr
        else:
            outbox = self._servers[source].directory / name
            shutil.copyfile(original, outbox / "draft.tmp")
            started = time.perf_counter()
            (outbox / "draft.tmp").rename(outbox / PATH)
        files = "sftpost_source_files_total"
        wait_until(lambda: service.metric(files, source=name), 1800)
        seconds = time.perf_counter() - started
        assert service.metric(files, source=name, outcome="read") == 1
        return Landed(self._take(source, destination), seconds)

    def empty_sources(self):
        """Call it after the service has stopped."""
        for (source, server), destination in product(self._servers.items(), DESTINATIONS):
            shutil.rmtree(server.directory / f"{source}-{destination}", ignore_errors=True)

    def _source(self, source, destination):
        name = f"{source}-{destination}"
        usual = {"id": name, "format": "file", "destination": name, "afterRead": "delete"}
        if source == "hosted":
            return self._partner.source(username=name, **usual)
        server = self._servers[source]
        for folder in server.directory / name, (server.directory / name / PATH).parent:
            folder.mkdir()
            folder.chmod(0o777)
        paths = [f"{server.remote_directory}/{name}/**/*.pdf"]
        polling = {"minimumAgeSecs": 0, "pollIntervalSecs": 0.1}
        return server.settings(directory=None, paths=paths, **usual, **polling)

    def _destination(self, source, destination):
        usual = {"id": f"{source}-{destination}", "format": "file"}
        if destination == "s3":
            return self._buckets[source].settings(**usual)
        folder = self._folder / usual["id"]
        folder.mkdir()
        if destination == "sftp":
            return self._sftp.settings(directory=str(folder), **usual)
        return {"type": "directory", "directory": str(folder), **usual}

    def _take(self, source, destination):
        if destination == "s3":
            with self._buckets[source] as bucket:
                objects = bucket.objects().items()
                return {key: hashlib.sha256(data).hexdigest() for key, data in objects}
        folder = self._folder / f"{source}-{destination}"
        files = [path for path in folder.rglob("*") if path.is_file()]
        found = {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}
        for path in files:
            path.unlink()
        return found
