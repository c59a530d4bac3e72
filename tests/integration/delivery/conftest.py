from typing import NamedTuple

import pytest

from app.cli import main
from tests.support.gateway import Gateway, failure, write_config
from tests.support.gnupg import GnuPG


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
def gateway(running, tmp_path):
    """`gateway(settings)` serves that destination until the test ends."""
    return lambda settings, **unchecked: running(
        Gateway(write_config(tmp_path, settings), unchecked)
    )


@pytest.fixture
def fails(gateway, check):
    """`fails(settings, cause, *words)`: both the 503 and `check` say those words."""

    def expect(settings, cause, *words, **unchecked):
        answer = gateway(settings, **unchecked).post([{"n": 1}])
        result = check(settings)
        assert result.status == 1, result
        for text in (failure(answer), result.out.partition("FAIL  destination partner: ")[2]):
            assert all(word in text for word in words), text
        assert answer.json()["cause"] == cause
        return answer

    return expect


@pytest.fixture(scope="module")
def gpg():
    with GnuPG() as started:
        yield started
