"""The real process, while one account and one address use all that the limits allow."""

import asyncio
from contextlib import AsyncExitStack

import asyncssh
import psutil
import pytest
from asyncssh.packet import String, UInt32, UInt64

from app.remote.hosted import admission, server
from app.units import MIB
from tests.integration.sources.rig import until
from tests.support.hosted import RawSftp, lines, put
from tests.support.programs import LOOPBACK


@pytest.mark.slow
async def test_memory_stays_bounded_and_http_and_another_account_keep_working(rig, start_service):
    service = start_service(rig.config({"id": "other", "username": "other"}, quotaBytes=2 * MIB))
    process = psutil.Process(service.pid)
    async with AsyncExitStack() as stack:
        other = await stack.enter_async_context(rig.session(username="other"))
        async with rig.session() as sftp:
            await put(sftp, "a.tmp", bytes(MIB))
        await until(lambda: service.metric("sftpost_hosted_connections", source="in") == 0)
        idle = process.memory_info().rss

        # Each session asks for 2 GB, reads none of it, and then writes past the quota.
        connections = [await rig.connect() for _ in range(server.MAX_SESSIONS)]
        for n, connection in enumerate(connections):
            stack.callback(connection.abort)
            raw = await RawSftp.open(connection, window=2**32 - 1)
            _, source = await raw.request("OPEN", String("a.tmp"), UInt32(1), UInt32(0))
            _, target = await raw.request("OPEN", String(f"{n}.tmp"), UInt32(0x1A), UInt32(0))
            connection._transport.pause_reading()
            for _ in range(500):
                raw.send("READ", source, UInt64(0), UInt32(4 * MIB))
            for _ in range(16):
                raw.send("WRITE", target, UInt64(2**40), String(bytes(250_000)))
        with pytest.raises(asyncssh.Error):
            await stack.enter_async_context(rig.session())
        for _ in range(100):
            _, writer = await asyncio.open_connection(LOOPBACK, rig.port)
            stack.callback(writer.close)
        pending = admission.MAX_PENDING_PER_ADDRESS
        await until(
            lambda: service.metric("sftpost_hosted_refused_connections_total") > 100 - pending
        )

        assert service.metric("sftpost_hosted_pending_connections") == pending
        assert service.post([{"n": 1}]).status_code == 200
        await put(other, "a", lines(2))
        await until(lambda: rig.numbers == [1, 2])
        assert process.memory_info().rss - idle < 200 * MIB
        print("growth", (process.memory_info().rss - idle) / MIB)
    assert service.terminate() == 0
