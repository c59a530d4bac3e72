"""Three replicas behind HAProxy, writing to one OpenSSH directory."""

import os

import pytest

from tests.deploy.tier import TOKEN, HAProxy, Load, start_replica
from tests.support.files import landed_records, temporary_files
from tests.support.manual import example
from tests.support.programs import child_process, require, wait_until


@pytest.fixture
def link(openssh, relay_to):
    return relay_to(openssh)


@pytest.fixture
def balancer(openssh, link, start_service, running):
    destination = {"id": "partner", **openssh.settings(port=link.port, holdSecs=0.2)}
    return running(HAProxy([start_replica(start_service, destination) for _ in range(3)]))


def landed(openssh, field="n"):
    return sorted(record[field] for record in landed_records(openssh.directory))


def held(replica):
    return replica.metric("sftpost_held_requests")


def wait_until_busy(replica):
    wait_until(lambda: held(replica), what="a held request")


def wait_until_settled(balancer, name):
    """What the pre-stop delay is for: every request on its way to the replica has arrived."""

    def settled():
        sent = int(balancer.state(name)["scur"])
        return sent == held(balancer.replicas[name])

    wait_until(settled)


def test_a_rolling_restart_fails_no_request_and_loses_and_repeats_no_record(
    balancer, link, openssh
):
    with Load(balancer.url) as load:
        for name, replica in balancer.replicas.items():
            load.wait_for_more()
            # A frozen link keeps requests held in the replica until it has its signal.
            link.freeze()
            wait_until_busy(replica)
            balancer.tell(f"set server sftpost/{name} state drain")
            wait_until_settled(balancer, name)
            replica.terminate(wait=False)
            link.thaw()
            assert replica.process.wait(60) == 0
            replica.restart()
            balancer.tell(f"set server sftpost/{name} state ready")
            balancer.wait_for(name, "UP")
            wait_until_busy(replica)
    assert load.failures == []
    assert landed(openssh) == sorted(load.acknowledged)
    assert temporary_files(openssh.directory) == []


def test_kill_9_loses_nothing_that_was_acknowledged(balancer, link, openssh):
    replica = balancer.replicas["a"]
    with Load(balancer.url) as load:
        load.wait_for_more()
        link.freeze()
        # Answers from before the freeze may still be going out, and leave the replica idle.
        wait_until(lambda: sum(map(held, balancer.replicas.values())) == load.callers)
        wait_until_busy(replica)
        replica.kill()
        link.thaw()
        load.wait_for_more()
        replica.start()
        wait_until(lambda: replica.metric("sftpost_records_landed_total"))
    numbers = landed(openssh)
    assert load.failures, "no kill met a request"
    assert set(load.acknowledged) <= set(numbers)
    assert len(numbers) == len(set(numbers))


def test_syslog_ng_delivers_every_line_though_the_tier_refuses_at_first(
    balancer, openssh, tmp_path
):
    syslog_ng = require("syslog-ng", "syslog-ng-core and syslog-ng-mod-http")
    lines = [f'line {number:05}: "café" \\ {{}}' for number in range(20_000)]
    (tmp_path / "app.log").write_text("\n".join([*lines, ""]))
    (tmp_path / "syslog-ng.conf").write_text(f"""@version: 3.38
        options {{ use-dns(no); }};
        source app {{ file("{tmp_path}/app.log" flags(no-parse) log-iw-size(20000)); }};
        {example("sending.md", "c")}
        log {{ source(app); destination(partner); flags(flow-control); }};
    """)
    files = {"cfgfile": "conf", "persist-file": "state", "pidfile": "pid", "control": "ctl"}
    command = [syslog_ng, "--foreground", "--stderr", "--no-caps"]
    command += [f"--{option}={tmp_path}/syslog-ng.{ending}" for option, ending in files.items()]
    environment = os.environ | {"SFTPOST_URL": balancer.url, "SFTPOST_TOKEN": TOKEN}
    log = tmp_path / "output"

    for name in balancer.replicas:
        balancer.tell(f"set server sftpost/{name} state drain")
    with child_process(command, log=log, env=environment | {"no_proxy": "*"}) as shipper:
        wait_until(lambda: "status_code='503'" in log.read_text() or shipper.poll() is not None)
        assert shipper.poll() is None, log.read_text()
        for name in balancer.replicas:
            balancer.tell(f"set server sftpost/{name} state ready")
        wait_until(lambda: len(landed(openssh, "message")) >= len(lines), 90)
    assert landed(openssh, "message") == lines
