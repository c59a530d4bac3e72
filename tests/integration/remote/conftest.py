import asyncio

import pytest

from tests.support.filesystems import store_on


@pytest.fixture
async def open_store():
    """`open_store(server, **settings)` gives a store, and closes it after the test."""
    stores = []

    def start(server, **overrides):
        stores.append(store_on(server, **overrides))
        return stores[-1]

    yield start
    for store in stores:
        await store.aclose()
    await asyncio.sleep(0)  # sockets close in the loop's next turn
