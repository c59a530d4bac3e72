"""Fixtures for the journal's tests."""

import asyncio
import json
from pathlib import Path

import pytest

from app import logs
from app.cli import main
from tests.support.journals import UNUSED_DESTINATION, new_journal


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
def refused_start(monkeypatch, capsys):
    """`refused_start(settings)` gives what `sftpost serve` prints before it exits with 1."""
    monkeypatch.setattr(logs, "configure", lambda: None)

    def serve(settings):
        config = {"destinations": [UNUSED_DESTINATION], **settings}
        Path("refused.json").write_text(json.dumps(config, default=str))
        assert main(["serve", "--config", "refused.json", "--port", "0"]) == 1
        return capsys.readouterr().err

    return serve
