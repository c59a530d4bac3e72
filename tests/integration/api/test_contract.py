"""Schemathesis makes requests from the OpenAPI document, and checks the answers against it."""

import subprocess
import sys

from tests.support.programs import wait_until

CHECKS = [
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
    "not_a_server_error",
]
# Most requests name what exists, so that they get past the 404.
SETTINGS = """
[dictionaries.ids]
values = ["lines", "table", "named", "outbox"]

[dictionaries.runs]
values = [1]

[dictionaries.deliveries]
values = ["DELIVERY"]

[parameters]
"path.id" = { dictionary = "ids", probability = 0.9 }
"path.run" = { dictionary = "runs", probability = 0.5 }

[[operations]]
include-path-regex = "^/v1/deliveries/"
parameters = { "path.id" = { dictionary = "deliveries", probability = 0.9 } }
"""


def test_no_request_gets_a_server_error_or_an_undocumented_answer(openssh, start_service, tmp_path):
    kinds = {"lines": {}, "table": {"format": "parquet"}, "named": {"filePerBatch": True}}
    (openssh.directory / "out").mkdir()
    (openssh.directory / "out/good.ndjson").write_text('{"id": 1}\n')
    (openssh.directory / "out/bad.ndjson").write_text("{\n")
    source = openssh.settings(directory=None, paths=[f"{openssh.remote_directory}/out"])
    source |= {"id": "outbox", "destination": "lines", "mode": "once", "minimumAgeSecs": 0}
    source["format"] = "ndjson"
    config = {
        "sources": [source],
        "tokens": [{"name": "tester", "token": "TOKEN", "admin": True}],
        "destinations": [
            {"id": name, **openssh.settings(holdSecs=0, **more)} for name, more in kinds.items()
        ],
    }
    service = start_service(config, env={"TOKEN": "s3cret"})
    service.client.headers["Authorization"] = "Bearer s3cret"
    first_run = service.client.post("/v1/sources/outbox/runs").headers["Location"]
    wait_until(lambda: service.client.get(first_run).json()["files"], what="a run with files")
    delivery = service.post([{"id": 1}]).json()["id"]
    (tmp_path / "schemathesis.toml").write_text(SETTINGS.replace("DELIVERY", delivery))
    options = {
        "checks": ",".join(CHECKS),
        "header": "Authorization: Bearer s3cret",
        "phases": "examples,coverage,fuzzing",
        "max-examples": 50,
        "seed": 1,
        "suppress-health-check": "all",
        "request-timeout": 120,
    }

    run = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
        + [f"--{name}={value}" for name, value in options.items()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )

    assert run.returncode == 0, run.stdout + run.stderr
    assert service.metric("sftpost_batches_total", outcome="landed") > 0
    assert service.metric("sftpost_batches_total", outcome="refused") > 0
    assert "nothing_to_decide" in service.logs
    assert '"level": "error"' not in service.logs
