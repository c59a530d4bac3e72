"""A child process that encrypts can freeze or die without harm to other destinations."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from app.threads import WORKERS
from tests.support.files import all_files
from tests.support.programs import wait_until

ONE = [{"n": 1}]


@pytest.fixture
def frozen(mock_sftp, start_service, gpg):
    """A service with the destinations `secret` and `plain`, and its encrypting child, stopped."""
    encrypt = {"publicKey": gpg.public(gpg.new_key())}
    destinations = [
        {"id": "secret", **mock_sftp.settings(encrypt=encrypt, filePerBatch=True)},
        {"id": "plain", **mock_sftp.settings()},
    ]
    service = start_service({"destinations": destinations, "shutdownSecs": 1})
    assert service.post(ONE).status_code == 200
    (child,) = psutil.Process(service.process.pid).children()
    child.suspend()
    yield service, child
    with suppress(psutil.NoSuchProcess):
        child.kill()


def hold(service, threads, count):
    answers = [threads.submit(service.post, ONE) for _ in range(count)]
    wait_until(lambda: service.metric("sftpost_held_requests") == count)
    return answers


def test_files_that_wait_for_encryption_hold_up_no_other_destination(frozen):
    service, child = frozen
    with ThreadPoolExecutor(2 * WORKERS) as threads:
        answers = hold(service, threads, 2 * WORKERS)
        assert service.post(ONE, "plain").status_code == 200
        assert not any(answer.done() for answer in answers)
        child.resume()
        assert {answer.result().status_code for answer in answers} == {200}


def test_a_child_that_has_died_is_replaced(frozen, mock_sftp, gpg):
    service, child = frozen
    child.kill()
    wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert service.post(ONE).status_code == 200
    assert len([gpg.decrypt(file) for file in all_files(mock_sftp.directory)]) == 2


def test_a_frozen_child_does_not_delay_the_exit(frozen):
    service, child = frozen
    with ThreadPoolExecutor() as threads:
        (answer,) = hold(service, threads, 1)
        assert service.terminate() == 0
        assert answer.result().status_code == 503
    assert not child.is_running()
