"""Lands a file by posting it to a URL: one at a time, in the order of the records."""

import asyncio
from functools import partial

from .. import logs
from ..compression.writing import compressor
from ..config.http_destination import HttpDestination
from ..errors import Cause, ClientError, InvalidRecordError, RemoteError, ServerRefusalError
from ..receipts import Series
from ..remote.http import HttpEndpoint, UnreachableError
from ..remote.http_responses import Reply
from ..threads import Offload
from .health import Health
from .http_request import failure_of, own_headers, usual_headers
from .retry import Retrier
from .uploader import FileStatus, Upload

LONGEST_PROBE_PAUSE = 30.0


class HttpUploader:
    name_growth = 0

    def __init__(self, settings: HttpDestination, health: Health, offload: Offload) -> None:
        self._settings = settings
        self._health = health
        self._offload = offload
        self._now = asyncio.get_running_loop().time
        self._endpoint = HttpEndpoint(settings.url, settings.ca_file, settings.stall_after_secs)
        self._retrier = Retrier(1, settings.retry_for_secs, health)
        self._turn = asyncio.Lock()
        self._quiet_until = 0.0
        """When the receiver's Retry-After ends. It holds for every body."""

    def raise_if_hopeless(self, prefix: str) -> None:
        if prefix != prefix.strip(" "):
            reason = "the prefix starts or ends with a space, which a header cannot carry"
            raise InvalidRecordError(reason, field="__destination.prefix")

    async def land(self, parcel: Upload) -> None:
        async with self._turn:
            series = parcel.series or Series()
            if series.error:
                raise series.error.copy()
            try:
                await self._deliver(parcel)
            except (ClientError, RemoteError) as error:
                series.error = error.copy()
                raise

    async def delete(self, path: str) -> bool:
        return False

    async def run(self) -> None:
        """Connects while the host is not known to listen, so that `up` is true while idle."""
        pause = 1.0
        try:
            while True:
                last = self._health.last_error
                unreached = last is None or last.cause in (Cause.CONNECTION, Cause.HOST_KEY)
                if unreached and not self._health.up and not self._turn.locked():
                    await self._probe()
                pause = 1.0 if self._health.up else min(1.5 * pause, LONGEST_PROBE_PAUSE)
                await asyncio.sleep(pause)
        finally:
            await self._endpoint.close()

    async def _deliver(self, parcel: Upload) -> None:
        self._health.raise_if_given_up()
        body = await self._offload(partial(self._body_of, parcel))
        try:
            await self._retrier.run(parcel.path, partial(self._attempt, parcel, body))
        except RemoteError as error:
            self._health.given_up = error.copy()
            self._health.up = False
            raise

    async def _probe(self) -> None:
        known = self._health.last_error
        try:
            await self._endpoint.connect()
        except RemoteError as error:
            self._health.failed(error)
        else:
            if self._health.last_error is known:  # or a post has learned more meanwhile
                self._health.reached()

    def _body_of(self, parcel: Upload) -> bytes:
        stream = compressor(self._settings.compression)
        return b"".join([*map(stream.compress, parcel.content.chunks), stream.finish()])

    async def _attempt(self, parcel: Upload, body: bytes, time_left: float) -> None:
        await self._keep_quiet(min(time_left, self._settings.retry_for_secs))
        own = own_headers(self._settings)
        reply = await self._post(parcel, usual_headers(self._settings, parcel) | own, body)
        if reply.is_success:
            parcel.fate = FileStatus.COMMITTED
            if left_out := len(reply.parsed.rejected):
                name = self._settings.id
                logs.warning("the receiver left records out", destination=name, records=left_out)
            return
        failure = failure_of(reply, self._endpoint.name, own.values())
        if isinstance(failure, ClientError):
            self._health.reached()
        else:
            self._quiet_until = self._now() + reply.retry_after
        raise failure

    async def _keep_quiet(self, patience: float) -> None:
        seconds = self._quiet_until - self._now()
        if seconds > max(0, patience):
            asked = f"{self._endpoint.name} asked for no request for another {seconds:.0f} s"
            raise ServerRefusalError(f"{asked} (Retry-After)", Cause.SERVER, permanent=True)
        await asyncio.sleep(seconds)

    async def _post(self, parcel: Upload, headers: dict[str, str], body: bytes) -> Reply:
        before, parcel.fate = parcel.fate, FileStatus.UNKNOWN
        try:
            reply = await self._endpoint.post(headers, body)
        except RemoteError as error:
            if isinstance(error, UnreachableError | ServerRefusalError):
                parcel.fate = before
            elif error.cause is Cause.STALL:
                self._health.on_stall("write")
            raise
        if not reply.may_have_landed:
            parcel.fate = before
        return reply
