"""Fixtures for the queue's tests."""

import pytest

from tests.support.queues import YEARLY, contents_by_path


@pytest.fixture
def queued(mock_sftp, start_replica, tmp_path):
    """`await queued(format="csv")` starts a replica whose queue waits for a flush.

    The replicas of one test share a database: `on`, or else one on SQLite.
    """

    def start(on=None, top=None, server=mock_sftp, **overrides):
        destination = server.settings(
            **{"id": "partner", "prefix": "", "queue": YEARLY} | overrides
        )
        journal = on or {"stateDir": tmp_path / "state"}
        return start_replica({"destinations": [destination], **journal, **(top or {})})

    return start


@pytest.fixture
def landed(mock_sftp):
    """`landed()` gives the content of each visible file by its path."""
    return lambda: contents_by_path(mock_sftp.directory)
