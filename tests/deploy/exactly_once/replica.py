"""A replica with links of its own. Run as a program, this is `sftpost` with another lease."""

import os
import sys
from functools import partial
from unittest.mock import patch

from app.cli import main
from app.journal.journal import Journal
from tests.support.service import SFTPOST, Service


class Replica(Service):
    """`server_link` and `database_link` are its relays; on SQLite, the second is None."""

    def __init__(self, config, environment, lease_secs, server_link, database_link):
        super().__init__(config, env=environment | {"LEASE_SECS": str(lease_secs)})
        self.server_link, self.database_link = server_link, database_link

    def command(self):
        return [sys.executable, "-m", __name__, *super().command()[len(SFTPOST) :]]


if __name__ == "__main__":
    with patch("app.runtime.Journal", partial(Journal, lease_secs=float(os.environ["LEASE_SECS"]))):
        sys.exit(main())
