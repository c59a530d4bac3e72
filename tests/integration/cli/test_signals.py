"""What signals do to a running `sftpost serve`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import landed_records
from tests.support.programs import wait_until

pytestmark = pytest.mark.slow

ONE = [{"n": 1}]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT])
def test_a_stop_signal_turns_readyz_503_answers_held_requests_and_exits_0(mock_sftp, serve, stop):
    service = serve(mock_sftp, holdSecs=3600, fileIntervalSecs=3600)
    rename = mock_sftp.hold("rename")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(service.post, ONE, wait=None)
        wait_until(lambda: service.metric("sftpost_open_files") == 1)
        service.process.send_signal(stop)
        rename.wait()
        assert service.client.get("/readyz").status_code == 503
        rename.release()
        assert answer.result().status_code == 200
    assert service.process.wait(timeout=60) == 0
    assert landed_records(mock_sftp.directory) == ONE


def test_other_signals_do_not_end_the_service(mock_sftp, serve):
    service = serve(mock_sftp)
    rename = mock_sftp.hold("rename")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(service.post, ONE)
        rename.wait()
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            service.process.send_signal(number)
            wait_until(lambda name=number.name: name in service.logs)
        rename.release()
        assert answer.result().status_code == 200
    assert service.post(ONE).status_code == 200
