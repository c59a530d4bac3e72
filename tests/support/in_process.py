"""The product inside the test's process, which starts far faster than `Service`."""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from urllib.parse import quote

import httpx

from app.api.app import create_app
from app.runtime import Runtime, load_config
from tests.support.background import BackgroundLoop
from tests.support.service import NDJSON, ndjson


def write_config(folder, *destinations):
    """The first destination's id is `partner`, unless it has its own."""
    path = folder / "config.json"
    document = {"destinations": [{"id": "partner", **settings} for settings in destinations]}
    path.write_text(json.dumps(document, default=os.fspath))
    return path


class InProcessService:
    """Serves the file's one destination. `unchecked` overrides settings without validation."""

    def __init__(self, config_file, unchecked=None):
        config = load_config(config_file)
        (settings,) = config.destinations
        self._id = settings.id
        changed = settings.model_copy(update=unchecked)
        self._config = config.model_copy(update={"destinations": [changed]})
        self._resources = AsyncExitStack()

    def __enter__(self):
        self._loop = BackgroundLoop()
        self._loop.call(self._start)
        return self

    def __exit__(self, *_):
        self._loop.call(self._resources.aclose)
        self._loop.close()

    def get(self, path):
        return self._loop.call(self._client.get, path)

    def post(self, body, **options):
        """`body` is bytes, or a list of records. Options are `name`, `prefix` and `headers`."""
        return self.post_together([body], **options)[0]

    def put(self, path, content, headers=None):
        url = f"/v1/destinations/{self._id}/files/{quote(path)}"
        return self._loop.call(lambda: self._client.put(url, content=content, headers=headers))

    def post_together(self, bodies, **options):
        return self._loop.call(lambda: asyncio.gather(*(self._post(b, **options) for b in bodies)))

    async def _start(self):
        runtime = await self._resources.enter_async_context(Runtime(self._config))
        transport = httpx.ASGITransport(create_app(runtime))
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        self._client = await self._resources.enter_async_context(client)

    async def _post(self, body, name=None, prefix=None, headers=None):
        sent = {"Content-Type": NDJSON, "Prefer": "wait=0", **(headers or {})}
        sent |= {"X-File-Name": name, "X-Destination-Prefix": prefix}
        return await self._client.post(
            f"/v1/destinations/{self._id}/batches",
            content=ndjson(body) if isinstance(body, list) else body,
            headers={key: value.encode() for key, value in sent.items() if value is not None},
        )


def landed_paths(response):
    assert response.status_code == 200, response.text
    return [file["path"] for file in response.json()["files"]]


def failure(response):
    """The detail of a 503."""
    assert response.status_code == 503, response.text
    assert int(response.headers["Retry-After"]) > 0
    return response.json()["detail"]
