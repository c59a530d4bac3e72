"""The promises hold in simulated schedules, and the simulation notices when they do not."""

import asyncio
from contextlib import suppress

import pytest

from app.delivery.server.atomic_upload import AtomicUpload
from app.errors import ConnectionLostError, RemoteError
from app.remote.sftp.session import SftpSession
from tests.simulation.every_step import LAYOUTS, SERVERS, schedules
from tests.simulation.run import play
from tests.simulation.schedule import random_schedule

SEEDS = range(200)  # `make simulate` plays many more


def slow_except(quick, names):
    return [n if n == quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


@pytest.mark.parametrize("server", slow_except("usual", SERVERS))
@pytest.mark.parametrize("layout", slow_except("default", LAYOUTS))
def test_the_promises_hold_with_each_fault_at_each_step(layout, server):
    struck = set()
    for schedule in schedules(layout, server):
        print(schedule)
        replies = play(schedule).replies
        (fault,) = schedule.faults
        assert fault.fired
        assert replies[-1].status in (200, 409), "one fault kept the batch out for good"
        struck.add(fault.operation)
    assert struck >= {"connect", "mkdir", "open", "write", "sync", "close"}
    assert "rename" in struck or layout == "direct"


@pytest.mark.parametrize("start", slow_except(0, range(4)))
def test_the_promises_hold_in_random_schedules(start):
    statuses = set()
    for seed in SEEDS[start::4]:
        print("seed", seed)
        statuses.update(reply.status for reply in play(random_schedule(seed)).replies)
    assert statuses >= {200, 503, None}


def test_a_seed_always_plays_the_same_way():
    def calls(seed):
        return [call[:2] for call in play(random_schedule(seed)).server.calls]

    for seed in range(20):
        assert calls(seed) == calls(seed)


def find_a_broken_promise(words):
    for seed in SEEDS:
        try:
            play(random_schedule(seed))
        except AssertionError as error:
            if words in str(error):
                return True
    return False


def test_it_notices_an_answer_before_the_rename(monkeypatch):
    rename, unfinished = AtomicUpload._rename, []

    async def later(*args):
        with suppress(Exception):
            await rename(*args)

    async def do_not_wait(*args):
        unfinished.append(asyncio.create_task(later(*args)))
        return True

    monkeypatch.setattr(AtomicUpload, "_rename", do_not_wait)
    assert find_a_broken_promise("acknowledged, but not under its final name")


def test_it_notices_a_second_upload_after_a_lost_answer(monkeypatch):
    rename = AtomicUpload._rename

    async def start_afresh(landing, *args):
        try:
            return await rename(landing, *args)
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                landing._temporary = None
            raise

    monkeypatch.setattr(AtomicUpload, "_rename", start_afresh)
    assert find_a_broken_promise("a file landed twice")


@pytest.mark.slow
@pytest.mark.parametrize("server", ["discarding", "remounting"])
def test_it_notices_a_missing_temporary_file_taken_for_proof(monkeypatch, server):
    def play_all():
        for schedule in schedules("default", server):
            if schedule.faults[0].operation == "rename":
                play(schedule)

    async def assume(*_, **__):
        return True

    monkeypatch.setattr(AtomicUpload, "_decide_without_evidence", assume)
    with pytest.raises(AssertionError, match=r"not under its final name|never there"):
        play_all()


def test_it_notices_an_ignored_failure_to_close(monkeypatch):
    call = SftpSession.call

    async def shrug(session, operation, *args):
        with suppress(RemoteError if operation == "close" else ()):
            return await call(session, operation, *args)

    monkeypatch.setattr(SftpSession, "call", shrug)
    assert find_a_broken_promise("acknowledged before the file was closed")
