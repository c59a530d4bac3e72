"""The product on the test's own event loop, so that several replicas start in milliseconds."""

import asyncio
import json
import os
from contextlib import AsyncExitStack

import httpx

from app.api.app import create_app
from app.config.root import parse
from app.journal.database import Database
from app.journal.journal import LEASE_SECS, Journal
from app.journal.stores import open_store
from app.runtime import Runtime
from tests.support.programs import LOOPBACK
from tests.support.service import NDJSON, ndjson


class Replica:
    """`async with Replica(config)`. It sends to the destination `partner`."""

    def __init__(self, config, lease_secs=LEASE_SECS):
        def open_journal(config, metrics):
            return Journal(Database(open_store(config)), config.journal, metrics, lease_secs)

        document = json.loads(json.dumps(config, default=os.fspath))
        self.runtime = Runtime(parse(document), open_journal=open_journal)
        self.journal = self.runtime.journal
        self._resources = AsyncExitStack()

    async def __aenter__(self):
        transport = httpx.ASGITransport(create_app(self.runtime))
        await self._resources.enter_async_context(self.runtime)
        client = httpx.AsyncClient(transport=transport, base_url=f"http://{LOOPBACK}")
        self.client = await self._resources.enter_async_context(client)
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        await self._resources.aclose()

    async def post(self, body, key=None, **more):
        """`body` is bytes, or a list of records. `x_a` in `more` is the header `X-A`."""
        headers = {"content-type": NDJSON, "Prefer": "wait=0"} | key_header(key)
        headers |= {name.replace("_", "-"): value for name, value in more.items()}
        content = ndjson(body) if isinstance(body, list) else body
        url = "/v1/destinations/partner/batches"
        return await self.client.post(url, content=content, headers=headers)

    async def put(self, name, content, key=None):
        url = f"/v1/destinations/partner/files/{name}"
        return await self.client.put(url, content=content, headers=key_header(key))

    async def deliveries(self, **filters):
        response = await self.client.get("/v1/deliveries", params=filters)
        return response.raise_for_status().json()["deliveries"]

    async def delivery(self, response):
        """The present status of the delivery that got `response`."""
        found = await self.client.get(f"/v1/deliveries/{response.json()['id']}")
        return found.raise_for_status().json()

    async def queue(self):
        response = await self.client.get("/v1/destinations/partner")
        return response.raise_for_status().json()["queue"]

    async def flush(self):
        response = await self.client.post("/v1/destinations/partner/flush")
        assert response.status_code == 202, response.text

    async def queue_when(self, **wanted):
        """Waits until the queue's status has these values, and returns it."""
        async with asyncio.timeout(60):
            while not wanted.items() <= (status := await self.queue()).items():
                await asyncio.sleep(0.01)
        return status

    async def deliver_queue(self):
        await self.flush()
        await self.queue_when(deliveries=0)


def key_header(key):
    return {"Idempotency-Key": key} if key else {}
