"""Errors on the routes that FastAPI serves, and the other methods of a raw route."""

from types import SimpleNamespace

import httpx
import pytest

from app.api.app import create_app


@pytest.fixture
async def client():
    """Its runtime has no `metrics`, so `/metrics` fails as a bug would."""
    config = SimpleNamespace(tokens=[], max_body_bytes=100)
    app = create_app(SimpleNamespace(config=config, destinations={}, draining=True))
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield client


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/metrics", 503, "try_later"),
        ("/readyz", 503, "shutting_down"),
        ("/v1/destinations/other", 404, "not_found"),
        ("/nowhere", 404, None),
    ],
)
async def test_every_error_is_a_problem_and_none_is_a_500(client, path, status, cause):
    response = await client.get(path, headers={"X-Request-Id": "mine"})
    assert (response.status_code, response.json().get("cause")) == (status, cause)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.headers["X-Request-Id"] == "mine"


async def test_another_method_on_a_raw_route_is_a_405(client):
    response = await client.get("/v1/destinations/partner/batches")
    assert (response.status_code, response.headers["Allow"]) == (405, "POST")
    assert response.json()["detail"] == "Method Not Allowed; use POST"
