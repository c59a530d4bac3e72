from typing import NamedTuple

import pytest

from app.cli import main
from tests.support.in_process import InProcessService, failure, write_config


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """`command("keyscan", host)` runs it in this process."""

    def run(*words):
        capsys.readouterr()
        return Result(main(list(map(str, words))), *capsys.readouterr())

    return run


@pytest.fixture
def check(command, tmp_path):
    """`check(settings)` runs `sftpost check` on that destination."""
    return lambda settings, *words: command(
        "check", "--config", write_config(tmp_path, settings), *words
    )


@pytest.fixture
def in_process(running, tmp_path):
    """`in_process(settings)` serves that destination until the test ends."""
    return lambda settings, **unchecked: running(
        InProcessService(write_config(tmp_path, settings), unchecked)
    )


@pytest.fixture
def fails(in_process, check):
    """`fails(settings, cause, *words)`: both the 503 and `check` say those words."""

    def expect(settings, cause, *words, **unchecked):
        answer = in_process(settings, **unchecked).post([{"n": 1}])
        result = check(settings)
        assert result.status == 1, result
        for text in (failure(answer), result.out.partition("FAIL  destination partner: ")[2]):
            assert all(word in text for word in words), text
        assert answer.json()["cause"] == cause
        return answer

    return expect
