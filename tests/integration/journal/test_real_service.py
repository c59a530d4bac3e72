"""The journal of a real process: a caller that hangs up, a kill, a full disk and the command."""

import json
import os
import socket
import subprocess
import sys

import pytest
from sqlalchemy import select

from app.cli import main
from app.journal.schema import metadata
from tests.support.files import visible_files
from tests.support.filled_journal import connected, fill
from tests.support.programs import LOOPBACK, wait_until
from tests.support.service import product_environment
from tests.support.small_disk import SmallDiskService

pytestmark = pytest.mark.slow


def listed(service, **filters):
    answer = service.client.get("/v1/deliveries", params=filters)
    return answer.raise_for_status().json()["deliveries"]


def key(name):
    return {"Idempotency-Key": name}


def test_a_caller_that_hung_up_finds_the_outcome_after_a_kill(
    mock_sftp, start_service, journal_settings
):
    destination = mock_sftp.settings(id="a", holdSecs=0)
    service = start_service({"destinations": [destination], **journal_settings})
    rename = mock_sftp.hold("rename")
    with socket.create_connection((LOOPBACK, service.port)) as caller:
        head = b"POST /v1/destinations/a/batches HTTP/1.1\r\nHost: a\r\nX-Request-Id: mine\r\n"
        caller.sendall(head + b"Content-Type: application/json\r\nContent-Length: 2\r\n\r\n{}")
        rename.wait()
    (landing,) = listed(service, requestId="mine")
    assert (landing["state"], landing["files"][0]["state"]) == ("landing", "landing")
    rename.release()
    wait_until(lambda: listed(service, state="landed"), what="the landing")
    answered = service.post([{}]).json()

    service.restart()
    (landed,) = listed(service, requestId="mine")
    assert (landed["id"], landed["state"]) == (landing["id"], "landed")
    assert (mock_sftp.directory / landed["files"][0]["path"]).exists()
    assert [each["id"] for each in listed(service, state="landed")] == [
        answered["id"],
        landed["id"],
    ]


def test_it_holds_no_content_and_no_secret(mock_sftp, start_service, journal_settings):
    columns = [{"name": "n", "type": "int64"}, {"name": "text", "type": "string"}]
    table = {"format": "csv", "columns": columns, "maxErrorCount": 1, "retryForSecs": 0}
    destinations = [mock_sftp.settings(id="a", **table), mock_sftp.settings(id="b", format="file")]
    config = {"destinations": destinations, "tokens": [{"name": "acme", "token": "TOKEN"}]}
    service = start_service(config | journal_settings, env={"TOKEN": "private-token"})
    service.client.headers["Authorization"] = "Bearer private-token"
    good, bad = {"n": 1, "text": "private-text"}, {"n": "private-number"}
    assert service.post([good, bad], headers=key("key-2")).status_code == 200
    assert service.post([bad, bad], headers=key("key-3")).status_code == 422
    assert service.put("name", b"private-file", key("key-5"), "b").status_code == 200
    mock_sftp.fail("rename", times=None)
    assert service.post([good], headers=key("key-1")).status_code == 503
    assert [each["rejected"] for each in listed(service)] == [0, 0, 1]

    with connected(journal_settings) as connection:
        stored = str([connection.execute(select(t)).all() for t in metadata.sorted_tables]).encode()
    if folder := journal_settings.get("stateDir"):  # deleted rows stay in these for a while
        command = ["sh", "-c", 'cat "$0"/journal.*', folder]
        stored += subprocess.run(command, capture_output=True, check=True).stdout
    assert b"key-5" in stored
    assert b"private" not in stored


def test_a_full_disk_loses_nothing_that_was_acknowledged(mock_sftp, running):
    service = running(SmallDiskService({"destinations": [mock_sftp.settings(id="a")]}))
    first = service.post([{"n": 1}], headers=key("first")).json()
    service.fill_disk()
    refused = service.post([{"n": 2}], headers=key("second"))
    assert (refused.status_code, refused.json()["cause"]) == (503, "journal_down")
    assert "disk" in refused.json()["detail"]
    plain = service.post([{"n": 3}]).raise_for_status().json()
    assert service.metric("sftpost_journal_missed_deliveries_total") == 1
    assert service.client.get("/v1/deliveries").status_code == 503

    service.free_disk()
    wait_until(lambda: service.metric("sftpost_journal_up"), what="the journal")
    second = service.post([{"n": 2}], headers=key("second")).raise_for_status().json()
    service.fill_disk()
    service.restart()
    service.free_disk()
    wait_until(lambda: service.metric("sftpost_journal_up"), what="the journal")
    assert service.post([{"n": 1}], headers=key("first")).json() == first
    landed = [each["id"] for each in listed(service, state="landed")]
    assert landed == [second["id"], plain["id"], first["id"]]
    assert len(visible_files(mock_sftp.directory)) == 3


def test_the_command(mock_sftp, start_service, tmp_path, monkeypatch, capsys):
    config = {"stateDir": tmp_path, "tokens": [{"name": "ops", "token": "TOKEN", "admin": True}]}
    config["destinations"] = [mock_sftp.settings(id="a", ifUnconfirmed="fail")]
    service = start_service(config, env={"TOKEN": "s3cret"})
    with connected(config) as connection:
        ids = [f"{id_:016x}" for id_ in fill(connection, 150, key="char(27) || '[2J' || n")]
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.path).unlink())
    mock_sftp.drop("rename")
    sent = service.post([{}], headers={"Authorization": "Bearer s3cret", **key("a&b")}).json()
    environment = {"SFTPOST_URL": service.url, "SFTPOST_TOKEN": "s3cret"}
    monkeypatch.setattr(os, "environ", os.environ | environment)

    def run(*words, status=0):
        assert main(["deliveries", *words]) == status
        return capsys.readouterr()

    table, warning = run("--limit", "2")
    assert [line.split()[0] for line in table.splitlines()] == ["ID", sent["id"], ids[-1]]
    assert r"\x1b[2J149" in table
    assert f"--before {ids[-1]}" in warning
    everything, warning = run("--json", "--destination", "partner-0", "--limit", "150")
    assert ([each["id"] for each in json.loads(everything)["deliveries"]], warning) == (
        ids[::-1],
        "",
    )
    assert "unconfirmed" in run("--key", "a&b").out
    assert run("--request-id", "unknown").out == "No delivery matches.\n"
    assert sent["unconfirmed"][0]["sha256"] in run(sent["id"]).out
    assert "no unconfirmed" in run(sent["id"], "--arrived", "no", "--path", "other", status=1).err
    assert json.loads(run(sent["id"], "--arrived", "yes", "--json").out)["state"] == "landed"
    assert "its state is landed" in run(sent["id"], "--arrived", "no", status=1).err
    assert "16 hexadecimal digits" in run("12", status=1).err
    assert "since: must be a time" in run("--since", "today", status=2).err
    assert "ID" in run("--arrived", "yes", status=2).err

    command = [sys.executable, "-X", "importtime", "-m", "app", "deliveries"]
    done = subprocess.run(
        command, env=product_environment(environment), capture_output=True, check=True
    )
    assert b"sqlalchemy" not in done.stderr
