"""Servers live for a module, and each test has a folder of its own on them."""

import pytest

from tests.integration.sources.rig import SERVERS, Rig
from tests.support.mock_sftp.server import MockSftp
from tests.support.openssh import OpenSSH
from tests.support.receiver import Receiver


@pytest.fixture(scope="module", params=["openssh", "mock"])
def server(request):
    """Each test runs on OpenSSH and on the mock server, which needs no outside program."""
    with OpenSSH(unprivileged=True) if request.param == "openssh" else MockSftp() as started:
        yield started


@pytest.fixture(scope="module", params=SERVERS)
def any_server(request):
    with SERVERS[request.param](unprivileged=True) as started:
        yield started


@pytest.fixture
def rig(server, running, tmp_path):
    return Rig(server, running(Receiver()), tmp_path)


@pytest.fixture
def any_rig(any_server, running, tmp_path):
    return Rig(any_server, running(Receiver()), tmp_path)
