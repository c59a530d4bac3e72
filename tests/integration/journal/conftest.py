"""Fixtures for the journal's tests."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.journals import new_journal
from tests.support.replicas import Replica


@pytest.fixture
async def start_journal():
    """`await start_journal(settings)` is a process's journal. It is stopped after the test."""
    journals = []

    async def start(settings, **options):
        journals.append(journal := new_journal(settings, **options))
        await journal.start()
        return journal

    yield start
    await asyncio.gather(*(journal.stop(1) for journal in journals))


@pytest.fixture
async def start_replica():
    async with AsyncExitStack() as stack:
        yield lambda config, **options: stack.enter_async_context(Replica(config, **options))
