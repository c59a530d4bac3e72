"""A short run of `tests.deploy.exactly_once`, with every kind of fault and a short lease."""

import pytest

from tests.deploy.exactly_once.run import kinds_of_fault, run


@pytest.mark.parametrize("storage", ["sqlite", "postgresql"])
def test_keyed_requests_land_once_through_faults_of_each_kind(storage):
    summary = run(kinds_of_fault(storage), storage, lease_secs=1.5)

    assert summary["faults that met a request in progress"] > 0
    assert summary["keys with several files"] > 0
