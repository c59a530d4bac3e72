"""Schedules that inject every kind of fault at every SFTP call of one batch's upload."""

import itertools
from collections import Counter

from tests.simulation.run import play
from tests.simulation.schedule import CONTROL_LINES, FAULT_KINDS, Client, Schedule, is_survivable
from tests.simulation.server import Fault

LAYOUTS = {
    "default": {},
    "staged": {"tempDirectory": "staging"},
    "direct": {"rename": False},
    "named": {"filePerBatch": True},
    "control": {"controlFile": {"lines": CONTROL_LINES}},
    "named-control": {
        "filePerBatch": True,
        "controlFile": {"directory": "control", "lines": CONTROL_LINES},
    },
}
SERVERS = {
    "usual": {},
    "discarding": {"discards_uploads": True},
    "remounting": {"loses_directory_for": 5},
}


def schedules(layout, server):
    """Yields one schedule for each fault. The moment at which the client disconnects varies too."""
    settings = {"holdSecs": 0, **LAYOUTS[layout]}
    calls = _calls_without_faults(settings)
    disconnects = itertools.cycle([None, *(moment for moment, *_ in calls), None, 0.1, 20])
    for (_, operation, skip), kind, when in itertools.product(
        calls, FAULT_KINDS, ("before", "after")
    ):
        fault = Fault(operation, kind, when, skip)
        # The other servers differ only once a session has broken, which a refusal does not cause.
        is_new = server == "usual" or kind not in ("fail", "deny")
        if is_new and is_survivable(fault, settings, {}):
            yield _schedule(settings, [fault], next(disconnects), SERVERS[server])


def _calls_without_faults(settings):
    """Each call's time and operation, and how many of that operation came before it."""
    calls, seen = [], Counter()
    for moment, operation, _ in play(_schedule(settings, [], None, {})).server.calls:
        if operation == "connect" and seen[operation]:
            break
        calls.append((moment, operation, seen[operation]))
        seen[operation] += 1
    return calls


def _schedule(settings, faults, disconnect_after, server):
    options = {"x_file_name": "pay.csv"} if settings.get("filePerBatch") else {}
    client = Client(
        ["a/"] * 9, disconnects=[disconnect_after, None, None], resend_after=11, options=options
    )
    return Schedule(0, [client], settings, server={"max_write": 500, **server}, faults=faults)
