"""Batches posted to an http destination that is another sftpost."""

import pytest

from tests.support.files import landed_records


@pytest.fixture
def front(openssh, start_service):
    columns = [{"name": "n", "type": "int64", "required": True}]
    partner = {"id": "partner", **openssh.settings(columns=columns, holdSecs=600)}
    env = {"ONWARD_TOKEN": "onward-0123456789abcdef0123456789abcdef"}
    tokens = [{"name": "front", "token": "ONWARD_TOKEN"}]
    back = start_service({"destinations": [partner], "tokens": tokens}, env=env)
    onward = {
        "id": "onward",
        "type": "http",
        "url": f"{back.url}/v1/destinations/partner/batches",
        "token": "ONWARD_TOKEN",
        "compression": "zstd",
        "maxBatchBytes": "4 KiB",
    }
    return start_service({"destinations": [onward]}, env=env)


def test_a_batch_lands_through_two_services_and_a_refusal_comes_back(front, openssh):
    records = [{"n": n} for n in range(1000)]

    landed = front.post(records, headers={"X-Destination-Prefix": "zürich/"}, wait=None)
    refused = front.post([{"n": 1}, {"n": "many"}])

    assert landed.json()["records"] == 1000
    assert sorted(landed_records(openssh.directory / "zürich"), key=lambda r: r["n"]) == records
    assert refused.status_code == 422
    assert "record 2, field 'n'" in refused.json()["detail"]
    assert len(landed_records(openssh.directory)) == 1000
    assert front.client.get("/v1/destinations/onward").json()["up"]


@pytest.mark.slow
def test_an_unconfirmed_file_is_not_sent_again_through_two_services(
    mock_sftp, serve, start_service
):
    back = serve(mock_sftp, ifUnconfirmed="fail")
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.path).unlink())
    mock_sftp.drop("rename")
    onward = {"id": "onward", "type": "http", "url": f"{back.url}/v1/destinations/partner/batches"}
    answer = start_service({"destinations": [onward]}).post([{"n": 1}])

    assert (answer.status_code, answer.json()["cause"]) == (503, "unconfirmed")
    assert back.metric("sftpost_batches_total") == 1
