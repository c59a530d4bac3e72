"""The commands and the real process: from issuing an account to the expiry of its files."""

import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import paramiko
import pytest
import yaml

from app.cli import main
from tests.support.manual import example
from tests.support.programs import LOOPBACK, free_port, wait_until
from tests.support.receiver import Receiver, Response

HOME = "/upload/east/production/acme"
COLUMNS = [{"name": "id", "type": "int64", "required": True}, {"name": "city", "maxLength": 9}]


def command(capsys, *words):
    status = main(list(map(str, words)))
    printed = capsys.readouterr()
    return status, printed.out + printed.err


@pytest.mark.slow
def test_a_load_survives_kill_9_and_its_history_outlasts_its_files(
    running, start_service, tmp_path, capsys
):
    receiver, port, file = running(Receiver(usual=lambda _: Response(503))), free_port(), "c.json"
    out = {"id": "warehouse", "type": "http", "url": receiver.url, "retryForSecs": 0}
    config = {"destinations": [out], "server": {"port": port}, "stateDir": str(tmp_path / "state")}
    Path(file).write_text(json.dumps(config))
    words = "account", "acme", "--home", HOME, "--table", "stores", "--config", file
    status, printed = command(capsys, *words)
    password, key = (Path(f"secrets/acme-{n}").read_text() for n in ("password", "api-key"))
    assert (status, len(key), password in printed, key in printed) == (0, 128, False, False)
    config |= yaml.safe_load(printed)
    config["sources"][0]["controlFiles"]["tables"]["stores"]["columns"] = COLUMNS
    service = start_service(config)

    with zipfile.ZipFile("stores_1.csv.zip", "w") as archive:
        archive.writestr("stores_1.csv", 'id,city\n"1","Oslo"\n"x","Bern"\n"3","Lima"\n')
    control = f"uploadFilename=stores_*.zip\nuserAPIKey={key}\nrunTaskJob=j\ntargetTableName=stores"
    with paramiko.Transport((LOOPBACK, port)) as transport:
        transport.connect(username="acme", password=password)
        host_key = transport.get_remote_server_key().fingerprint
        sftp = transport.open_sftp_client()
        sftp.put("stores_1.csv.zip", f"{HOME}/stores_1.csv.zip")
        unfinished = sftp.open(f"{HOME}/stores_2.csv.zip", "wb", bufsize=0)
        unfinished.write(Path("stores_1.csv.zip").read_bytes() + bytes(2**21))
        with sftp.open(f"{HOME}/ctlfile/stores.ctl", "w") as remote:
            remote.write(control)
        service.kill()
    assert host_key in printed
    assert host_key in service.logs

    delivered = []
    receiver.usual = lambda post: delivered.extend(post.records) or Response()
    service.start()

    def details(kind):
        runs = service.client.get("/v1/sources/acme/runs").json()["runs"]
        pages = (service.client.get(f"/v1/sources/acme/runs/{run['id']}").json() for run in runs)
        return [entry for page in pages for entry in page[kind]]

    [load] = wait_until(lambda: [each for each in details("loads") if each["state"] == "loaded"])
    assert (load["records"], load["rejected"]) == (2, 1)
    assert delivered == [{"id": 1, "city": "Oslo"}, {"id": 3, "city": "Lima"}]
    Path(file).write_text(json.dumps(config))
    status, checked = command(capsys, "check", "--config", file)
    assert (
        f"ok    server: serve listens on 127.0.0.1 port {port}, with the host key {host_key}"
        in checked
    )
    assert "ok    source acme: user acme, and 2 files match" in checked

    assert service.terminate() == 0
    account = tmp_path / "state/hosted/accounts/acme"
    with closing(sqlite3.connect(account / "index.sqlite")) as index:
        assert index.execute("SELECT count(*) FROM files").fetchall() == [(2,)]
    config["sources"][0]["keepDays"] = 0.00001
    service.restart()
    wait_until(lambda: sum(each["state"] == "removed" for each in details("files")) == 2)
    assert not list((account / "files").iterdir())
    assert load in details("loads")
    assert len(delivered) == 2


def test_account_keeps_its_secrets_private_and_never_replaces_them(capsys):
    assert command(capsys, "account", "acme")[0] == 0
    secrets = {path: path.read_text() for path in Path("secrets").iterdir()}
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600, 0o600]
    status, printed = command(capsys, "account", "acme")
    assert (status, "exists already" in printed) == (1, True)
    for words in ["../x"], ["b", "--home", "b"], ["b", "--table", "a b"]:
        assert command(capsys, "account", *words)[0] == 2
    assert {path: path.read_text() for path in Path("secrets").iterdir()} == secrets


def test_the_manuals_example_is_valid(capsys, monkeypatch):
    monkeypatch.setenv("ACME_PASSWORD", "a password")
    Path("sftpost.yaml").write_text(example("hosting.md", "yaml"))
    assert command(capsys, "check", "--offline", "--config", "sftpost.yaml")[0] == 0
