import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.files import landed_records
from tests.support.programs import CHECKOUT
from tests.support.service import run_cli


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "COMMAND"),
        (["serve"], "--config"),
        (["serve", "--config", "none.yaml"], "No such file"),
    ],
)
def test_a_wrong_call_exits_2_without_a_traceback(args, words):
    result = run_cli(*args)
    assert result.returncode == 2
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_key_that_cannot_be_read_stops_the_start_and_is_not_shown(mock_sftp, tmp_path):
    config = tmp_path / "config.json"
    destination = {"id": "a", **mock_sftp.settings(privateKey="KEY")}
    config.write_text(json.dumps({"destinations": [destination]}))
    result = run_cli("serve", "--config", config, env={"KEY": "not-a-key"})
    assert result.returncode == 2
    assert "destinations[0].privateKey" in result.stderr
    assert "not-a-key" not in result.stderr


def test_it_starts_and_is_ready_while_the_server_is_down(mock_sftp, serve):
    mock_sftp.stop()
    service = serve(mock_sftp)
    assert service.client.get("/readyz").status_code == 200
    assert service.metric("sftpost_destination_up") == 0
    assert service.terminate() == 0


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "app", source / "app", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    shutil.rmtree(source)
    demo = [sys.executable, "-m", "sftpost", "demo", "--once", "--port", "0", "--dir", "../inbox"]
    shown = subprocess.check_output(demo, cwd=tmp_path / "installed", text=True)
    orders = [record["order"] for record in landed_records(tmp_path / "inbox")]
    assert orders == [1001, 1002, 1003, "1004", "1005"]  # a batch, and then an uploaded CSV file
    assert "curl http://127.0.0.1:" in shown
