"""Settings and fixtures for all tests."""

from contextlib import AsyncExitStack, ExitStack
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.gnupg import GnuPG
from tests.support.mock_sftp.server import MockSftp
from tests.support.openssh import OpenSSH
from tests.support.postgresql import PostgreSql
from tests.support.relay import Relay
from tests.support.replicas import Replica
from tests.support.s3 import S3Server
from tests.support.service import Service

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")
# Hypothesis also draws on the literals of whichever of our modules are loaded, so its examples
# would depend on the tests that a worker ran before. No setting turns that off.
patch.object(providers, "_get_local_constants", providers.Constants).start()


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path_factory, monkeypatch):
    """The default `stateDir` is in it, so no test sees another's journal."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def running():
    """`running(OpenSSH(...))` starts a server, relay or service, and ends it after the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def openssh(running):
    return running(OpenSSH())


@pytest.fixture
def mock_sftp(running):
    return running(MockSftp())


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, running):
    return running(s3_server.new_bucket())


@pytest.fixture(scope="session")
def shared_postgresql():
    """One server for all tests of a worker. A test that stops it takes `postgresql` instead."""
    with PostgreSql() as server:
        yield server


@pytest.fixture
def postgresql(running):
    return running(PostgreSql())


@pytest.fixture
def postgresql_url(shared_postgresql):
    """A new, empty database."""
    url = shared_postgresql.new_database()
    yield url
    shared_postgresql.drop_database(url)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def journal_settings(request, tmp_path_factory):
    """Top-level settings for a new journal of each kind. Services that have them share it."""
    folder = tmp_path_factory.mktemp("journal")
    if request.param == "sqlite":
        return {"stateDir": str(folder)}
    (folder / "url").write_text(request.getfixturevalue("postgresql_url"))
    return {"database": {"file": str(folder / "url")}}


@pytest.fixture(scope="module")
def gpg():
    with GnuPG() as started:
        yield started


@pytest.fixture
def relay_to(running):
    """`relay_to(server)` starts a relay in front of it."""
    return lambda server: running(Relay(server.port))


@pytest.fixture
def start_service(running):
    """`start_service(config, env=...)` runs the product. A failed test shows its log."""
    services = []

    def start(config, **options):
        services.append(running(Service(config, **options)))
        return services[-1]

    yield start
    for service in services:
        print(service.logs[-20_000:])


@pytest.fixture
async def start_replica():
    async with AsyncExitStack() as stack:
        yield lambda config, **options: stack.enter_async_context(Replica(config, **options))


@pytest.fixture
def serve(start_service):
    """`serve(server, format="json")` runs the product with the one destination `partner`."""

    def start(server, env=None, **overrides):
        destination = {"id": "partner", **server.settings(**overrides)}
        return start_service({"destinations": [destination]}, env=env)

    return start
