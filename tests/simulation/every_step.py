"""Schedules that put each kind of fault at each call of one batch's landing, leaving none out."""

import itertools
from collections import Counter

from tests.simulation.run import play
from tests.simulation.schedule import CONTROL_LINES, KINDS, Caller, Schedule, is_fair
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
    """The caller's hang-up moves through the phases as the fault does, at another pace."""
    settings = {"holdSecs": 0, **LAYOUTS[layout]}
    calls = _calls_of_a_clean_landing(settings)
    hang_ups = itertools.cycle([None, *(moment for moment, *_ in calls), None, 0.1, 20])
    for (_, operation, skip), kind, when in itertools.product(calls, KINDS, ("before", "after")):
        fault = Fault(operation, kind, when, skip)
        if is_fair(fault, settings, {}):
            yield _schedule(settings, [fault], next(hang_ups), SERVERS[server])


def _calls_of_a_clean_landing(settings):
    """Each call's time and operation, and how many of that operation came before it."""
    calls, seen = [], Counter()
    for moment, operation, _ in play(_schedule(settings, [], None, {})).server.calls:
        if operation == "connect" and seen[operation]:
            break
        calls.append((moment, operation, seen[operation]))
        seen[operation] += 1
    return calls


def _schedule(settings, faults, hang_up, server):
    options = {"x_file_name": "pay.csv"} if settings.get("filePerBatch") else {}
    caller = Caller(["a/"] * 9, hang_ups=[hang_up, None, None], resend_after=11, options=options)
    return Schedule(0, [caller], settings, server={"max_write": 500, **server}, faults=faults)
