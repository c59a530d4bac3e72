"""The manual's curl and Python examples, and /docs in a browser."""

import json
import os
import subprocess
import sys

import pytest

from tests.deploy.tier import TOKEN, start_replica
from tests.support.files import landed_records
from tests.support.manual import example
from tests.support.programs import require

ORDERS = [{"order": 1}, {"order": 2}]


@pytest.fixture
def service(openssh, start_service):
    return start_replica(start_service, {"id": "partner", **openssh.settings(holdSecs=0)})


@pytest.fixture
def run(service, tmp_path):
    variables = {"SFTPOST_URL": service.url, "SFTPOST_TOKEN": TOKEN, "no_proxy": "*"}
    return lambda *command: subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | variables, text=True
    )


def test_the_curl_example_delivers_once_however_often_it_is_run(run, openssh):
    require("curl", "curl")
    first, again = (json.loads(run("sh", "-ec", example("sending.md", "sh"))) for _ in range(2))
    assert first == again
    assert landed_records(openssh.directory / "orders") == ORDERS


def test_the_python_example_delivers(run, openssh):
    assert ".ndjson.gz" in run(sys.executable, "-c", example("sending.md", "python"))
    assert landed_records(openssh.directory) == ORDERS


def test_a_batch_can_be_posted_from_the_docs_page_with_no_internet(service, openssh):
    playwright = pytest.importorskip(
        "playwright.sync_api", reason="needs playwright: run .ci/chart-tools"
    )
    chromium = require("chromium", "chromium")
    elsewhere = []

    def refuse(route):
        elsewhere.append(route.request.url)
        route.abort()

    with playwright.sync_playwright() as driver:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = driver.chromium.launch(executable_path=chromium, args=offline).new_page()
        page.route(lambda url: not url.startswith(service.url), refuse)
        page.goto(f"{service.url}/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".auth-container input").fill(TOKEN)
        page.locator(".auth-container button.authorize").click()
        page.locator(".auth-container button.btn-done").click()

        operation = page.locator(".opblock-post", has_text="/batches")
        operation.locator(".opblock-summary-control").click()
        operation.locator(".try-out__btn, .execute").first.wait_for()
        if operation.locator(".execute").count() == 0:
            operation.locator(".try-out__btn").click()
        operation.locator('tr[data-param-in="path"] input').fill("partner")
        # The page's own example, as a newcomer would send it.
        operation.locator(".execute").click()
        answer = operation.locator(".live-responses-table .response")
        assert answer.locator(".response-col_status").inner_text() == "200", answer.inner_text()
        shown = json.loads(answer.locator(".highlight-code pre").inner_text())

    assert len(landed_records(openssh.directory)) == shown["records"] > 0
    assert elsewhere == []
