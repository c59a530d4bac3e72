"""An event loop in a thread, so that a server keeps running while its test blocks."""

import asyncio
import inspect
import threading
from concurrent.futures import Future


class BackgroundLoop:
    """Starts its thread at once; `close` ends it."""

    def __init__(self):
        started = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(_idle(started)), daemon=True)
        self._thread.start()
        self._loop, self._closing = started.result()

    def call(self, function, *args):
        """Run a function or coroutine function on the loop, and return its result."""

        async def run():
            result = function(*args)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(timeout=60)

    def close(self):
        """Cancel the tasks that remain and end the thread."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()


async def _idle(started):
    closing = asyncio.Event()
    started.set_result((asyncio.get_running_loop(), closing))
    await closing.wait()
