import json

import pytest

from tests.support.programs import wait_until
from tests.support.service import run_cli

pytestmark = pytest.mark.slow


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def guarded(mock_sftp, start_service, tmp_path):
    (tmp_path / "token").write_text("first\n")
    tokens = [
        {"name": "admin", "token": {"file": tmp_path / "token"}},
        {"name": "acme", "token": "ACME", "destinations": ["a"], "prefix": "acme/"},
    ]
    destinations = [{"id": name, **mock_sftp.settings(prefix="in/")} for name in "ab"]
    return start_service({"tokens": tokens, "destinations": destinations}, env={"ACME": "s3cret"})


def test_v1_needs_a_token_and_probes_do_not(guarded):
    assert guarded.post([{}]).status_code == 401
    assert guarded.post([{}], headers=bearer("wrong")).headers["www-authenticate"] == "Bearer"
    assert guarded.client.get("/v1/destinations").status_code == 401
    for path in ("/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"):
        assert guarded.client.get(path).status_code == 200


def test_a_token_reaches_only_its_destinations_and_folder(guarded):
    acme = bearer("s3cret")
    assert guarded.post([{}], "b", headers=acme).status_code == 403
    listed = guarded.client.get("/v1/destinations", headers=acme).json()["destinations"]
    assert [entry["id"] for entry in listed] == ["a"]
    files = guarded.post([{}, {"__destination.prefix": "own/"}], "a", headers=acme).json()["files"]
    assert sorted(file["path"].rpartition("/")[0] for file in files) == ["acme/in", "acme/own"]
    assert "s3cret" not in guarded.logs


def test_a_token_rotates_without_a_restart(guarded, tmp_path):
    assert guarded.post([{}], headers=bearer("first")).status_code == 200
    (tmp_path / "token").write_text("second\n")
    wait_until(lambda: guarded.post([{}], headers=bearer("second")).status_code == 200)
    assert guarded.post([{}], headers=bearer("first")).status_code == 401


def test_without_tokens_a_foreign_web_page_cannot_post(mock_sftp, serve):
    service = serve(mock_sftp)
    rebound = {"Origin": "http://evil.example", "Host": "evil.example"}
    for headers in ({"Origin": "https://evil.example"}, {"Origin": "null"}, rebound):
        assert service.post([{}], headers=headers).status_code == 403
    assert service.post([{}], headers={"Origin": service.url}).status_code == 200


def test_without_tokens_it_listens_only_on_loopback(mock_sftp, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"destinations": [{"id": "a", **mock_sftp.settings()}]}))
    result = run_cli("serve", env={"SFTPOST_CONFIG": str(config), "SFTPOST_HOST": "0.0.0.0"})
    assert result.returncode == 2
    assert "auth: none" in result.stderr
