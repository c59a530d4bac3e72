"""The fixture of the hosted server's tests."""

import pytest

from tests.support.hosted import HostedRig
from tests.support.receiver import Receiver


@pytest.fixture
async def rig(running, tmp_path):
    started = HostedRig(running(Receiver()), tmp_path)
    yield started
    await started.stop()
