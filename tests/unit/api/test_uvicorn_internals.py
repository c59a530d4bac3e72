"""Fails when a release of uvicorn changes something that app/api/uvicorn_internals.py relies on."""

import asyncio
import inspect
import json
import math
import re
import socket
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import uvicorn

from app.api import uvicorn_internals
from app.api.server import HttpProtocol, SharedReadBuffer
from app.api.uvicorn_internals import GuardedHttp, GuardedServer, _PipelineFlowControl

MODULE = Path(uvicorn_internals.__file__)
CHANGED = f"uvicorn {uvicorn.__version__} has changed; adapt app/api/{MODULE.name}"
OVERRIDES = {
    GuardedServer: "on_tick handle_exit shutdown",
    _PipelineFlowControl: "resume_reading",
    GuardedHttp: "connection_made connection_lost eof_received data_received on_message_begin "
    "on_body "
    "on_headers_complete on_message_complete on_response_complete _start_asgi_task _should_upgrade",
}
ATTRIBUTES = {
    "protocol": "loop parser transport flow pipeline scope headers url cycle expect_100_continue",
    "cycle": "scope body keep_alive disconnected message_event response_started response_complete",
    "flow": "read_paused pause_reading _transport",
}
GET = b"GET / HTTP/1.1\r\n\r\n"


class Peer:
    """A client's connection to a `GuardedServer` whose application responds when told to."""

    def __init__(self):
        self.requests = asyncio.Queue()
        self.may_respond = asyncio.Event()
        self.ticked = asyncio.Event()
        self.drained = False

    async def app(self, scope, receive, send):
        self.requests.put_nowait(receive)
        await self.may_respond.wait()
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def drain(self):
        self.drained = True

    async def start_request(self, data):
        """Sends `data`, and returns the ASGI `receive` of its first request."""
        self.writer.write(data)
        return await self.requests.get()

    async def response(self):
        self.may_respond.set()
        return await self.reader.readuntil(b"\r\n\r\n")


@asynccontextmanager
async def connected(guard):
    """Any failure in the block says that `guard` is broken."""
    peer, http = Peer(), partial(HttpProtocol, SharedReadBuffer())
    config = uvicorn.Config(
        peer.app, http=http, ws="none", lifespan="off", interface="asgi3", log_config=None
    )
    server = GuardedServer(config, peer.ticked.set, peer.drain)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        peer.reader, peer.writer = await asyncio.open_connection(*listener.getsockname())
        try:
            async with asyncio.timeout(30):
                await peer.ticked.wait()
                while not server.server_state.connections:
                    await asyncio.sleep(0)
                (peer.protocol,) = server.server_state.connections
                yield peer
        except Exception as error:
            raise AssertionError(f"{CHANGED}. This guard is broken: {guard}") from error
        finally:
            peer.may_respond.set()
            peer.writer.transport.abort()
            server.should_exit = True
            await serving
    assert peer.drained, f"{CHANGED}: Server.shutdown was not called"


def test_no_other_file_imports_from_inside_uvicorn():
    inside = re.compile(r"(from|import) uvicorn\.|\(uvicorn\.Server\)")
    files = MODULE.parents[1].rglob("*.py")
    assert [file for file in files if inside.search(file.read_text())] == [MODULE]


@pytest.mark.parametrize("cls", OVERRIDES)
def test_the_overridden_methods_exist_with_the_same_parameters(cls):
    (base,) = cls.__bases__
    overridden = {name for name in vars(cls) if hasattr(base, name) and not name.startswith("__")}
    assert overridden == set(OVERRIDES[cls].split()), f"{CHANGED}: methods of {base.__name__}"
    for name in overridden:
        ours, theirs = (list(inspect.signature(getattr(c, name)).parameters) for c in (cls, base))
        assert ours == theirs, f"{CHANGED}: parameters of {base.__name__}.{name}"


async def test_uvicorn_defines_the_attributes_that_the_guards_use():
    async with connected("reading uvicorn's attributes") as peer:
        await peer.start_request(GET)
        guarded = peer.protocol
        plain = GuardedHttp.__base__(guarded.config, guarded.server_state, {})
        plain.on_message_begin()
        for name, owner in {
            "protocol": plain,
            "cycle": guarded.cycle,
            "flow": guarded.flow,
        }.items():
            assert [one for one in ATTRIBUTES[name].split() if not hasattr(owner, one)] == []


async def test_unfinished_headers_get_a_408_at_their_deadline():
    async with connected("the timeout for headers") as peer:
        await peer.start_request(GET + b"GET / HTTP/1.1\r\nHost:")
        await peer.response()
        peer.protocol.close_if_overdue(asyncio.get_running_loop().time() + 16)
        assert json.loads((await peer.reader.read()).partition(b"\r\n\r\n")[2])["status"] == 408


async def test_an_idle_connection_is_closed_but_a_waiting_request_is_not():
    async with connected("the idle timeout") as peer:
        await peer.start_request(GET)
        peer.protocol.close_if_overdue(math.inf)
        assert b" 204 " in await peer.response()
        peer.protocol.close_if_overdue(math.inf)
        assert await peer.reader.read() == b""


async def test_reading_stays_paused_while_a_pipelined_request_is_queued():
    async with connected("the bound on pipelining") as peer:
        receive = await peer.start_request(GET * 2)
        await receive()  # uvicorn alone would resume reading here
        assert not peer.protocol.transport.is_reading()
        assert b" 204 " in await peer.response()
        assert b" 204 " in await peer.response()
        assert peer.protocol.transport.is_reading()


async def test_a_request_with_another_queued_behind_it_learns_of_a_disconnect():
    async with connected("reporting a disconnect") as peer:
        receive = await peer.start_request(GET * 2)
        await receive()
        peer.protocol.transport.abort()
        assert await receive() == {"type": "http.disconnect"}


@pytest.mark.parametrize("method", [b"POST", b"PUT"])
async def test_an_early_response_closes_only_the_sending_side(method):
    async with connected("the lingering close") as peer:
        headers = b"Connection: close\r\nContent-Length: 9\r\n\r\n"
        await peer.start_request(method + b" / HTTP/1.1\r\n" + headers + b"part")
        assert b" 204 " in await peer.response()
        assert await peer.reader.read() == b""
        assert not peer.protocol.transport.is_closing()
        assert not peer.protocol.cycle.body
        peer.protocol.close_if_overdue(math.inf)
        assert peer.protocol.transport.is_closing()
