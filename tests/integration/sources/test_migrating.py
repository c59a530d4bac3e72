"""The examples of docs/migrating.md, run against real servers."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.support.ftp_servers import Vsftpd
from tests.support.manual import examples
from tests.support.openssh import OpenSSH

pytestmark = pytest.mark.slow

BLOCKS = examples("migrating.md", "yaml")
EXAMPLES = {example["id"]: example for example in map(yaml.safe_load, BLOCKS)}
FILES = {
    "a.csv": "id,city\n1,Köln\n",
    "export-1.txt": 'id|city\n2|"a|b"\n',
    "export-x.txt": "left out\n",
    "app/a.log": "whole\nhalf",
}


@pytest.fixture
def pull(running, openssh, tmp_path):
    """Runs an example on a server that holds `FILES`; gives the records and the files left."""

    def run(name):
        example = EXAMPLES[name]
        tls = "explicit" if example["type"] == "ftps" else None
        server = running(OpenSSH() if example["type"] == "sftp" else Vsftpd(tls=tls))
        (server.directory / "app").mkdir()
        for path, text in FILES.items():
            (server.directory / path).write_text(text, encoding="utf-8")
            os.utime(server.directory / path, (0, 1_000_000_000))
        config = {
            "stateDir": str(tmp_path / "state"),
            "sources": [example | server.settings(directory=None)],
            "destinations": [openssh.settings(id=example["destination"], compression="none")],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        command = [sys.executable, "-m", "sftpost", "pull", name, "--config", tmp_path / "config"]
        subprocess.run(command, check=True)
        landed = b"".join(path.read_bytes() for path in openssh.directory.rglob("*.*"))
        left = {path for path in FILES if (server.directory / path).exists()}
        return list(map(json.loads, landed.splitlines())), left

    return run


def test_wombat(pull):
    added = {"sftp_path": "inbox/a.csv", "sftp_mod_time": "2001-09-09T01:46:40Z"}
    assert pull("orders") == ([{"id": "1", "city": "Köln"} | added], FILES.keys() - {"a.csv"})


def test_ftp_batch_source(pull):
    assert pull("exports") == ([{"id": "2", "city": "a|b"}], FILES.keys())


def test_keedio(pull):
    assert pull("logs") == ([{"_raw": "whole", "file": "inbox/app/a.log"}], FILES.keys())
