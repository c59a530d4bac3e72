"""A short soak, with every kind of fault that does not take ten seconds to pass."""

from tests.integration.faults.soak import soak

QUICK = ["cut", "freeze", "cut", "slow", "restart", "full_disk"]


def test_nothing_acknowledged_is_lost_through_faults_of_each_kind():
    summary = soak([*QUICK, "kill", "outage", "kill", *QUICK, *QUICK])

    assert summary["records"] > 0
    assert summary["answers"][503] > 0
    assert summary["retries"] > 0
