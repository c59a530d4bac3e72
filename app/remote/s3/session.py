"""The requests that a destination makes of a bucket.

A path is an object's key, or from `upload_path` that of an unfinished multipart upload. In the
metrics, starting one is `open`, a part is `write`, and what makes an object visible is `rename`.
"""

import base64
import hashlib
import posixpath
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, NoReturn

from ...config.destination import S3Destination
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...units import KIB
from ..filesystem import DirEntry, EntryType
from ..reconnect import hash_secrets
from ..refusals import (
    RemoteExistsError,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
)
from ..sftp.watchdog import CallObserver
from ..threaded_session import OwnThreads, ThreadedSession
from ..upload_session import UploadHandle, describe
from . import failures
from .client import new_client

_ID_KEY = "sftpost-id"
"""The metadata that tells one upload's object from another's under the same key."""
_SEPARATOR = "\\"  # no path of a file has one
_SLOWEST_RATE = 8 * KIB
"""Bytes a second. A silent store fails a request sooner, by the socket's timeout."""
_COMPLETE_SECS = 900
"""A store may take minutes to join the parts, and sends spaces meanwhile."""


def upload_path(key: str, upload_id: str) -> str:
    return f"{key}{_SEPARATOR}{upload_id}"


def key_of(path: str) -> str:
    return path.partition(_SEPARATOR)[0]


@dataclass(frozen=True, slots=True)
class Part:
    """A part that the store has confirmed."""

    number: int
    etag: str
    md5: str


class S3Connector:
    """Opens a destination's sessions. They share a client, as making one takes 0.1 s."""

    def __init__(self, settings: S3Destination, threads: OwnThreads) -> None:
        self.settings, self.threads = settings, threads
        self.has_conditional_writes = True
        self.client: Any = None
        self._keys = 0

    async def open(self, observer: CallObserver) -> "S3Session":
        session = S3Session(self, observer)
        try:
            await session.call("connect", session.bucket, self._make_client, _COMPLETE_SECS)
            await session.probe()
        except RemoteError as error:
            if error.cause is Cause.SIGN_IN:
                self._keys = 0  # the next attempt looks for the platform's identity again
            raise
        session.is_signed_in = True
        return session

    def close(self) -> None:
        if self.client:
            self.client.close()

    def _make_client(self) -> None:
        settings = self.settings
        keys = hash_secrets(settings.access_key, settings.secret_key, proxy=settings.proxy)
        if self.client is None or keys != self._keys:
            self.close()
            self.client, self._keys = new_client(settings, self.threads.limit), keys


class S3Session(ThreadedSession):
    """A bucket has no folders and no rename, so files land through the methods for objects."""

    stall_hint = "The store stopped answering; check it and the network, or raise stallAfterSecs"

    def __init__(self, connector: S3Connector, observer: CallObserver) -> None:
        self._connector, self._settings = connector, connector.settings
        super().__init__(connector.threads, self._settings.stall_after_secs, observer)
        self.bucket = f"the bucket {self._settings.bucket}"
        self.is_signed_in = False

    def convert(self, error: Exception, operation: str, action: str) -> RemoteError | None:
        converted = failures.convert(error, operation, action, self._settings)
        if converted and converted.cause is Cause.SIGN_IN and self.is_signed_in:
            return failures.NotSentError(str(converted))  # the next session reads the keys again
        if type(converted) is ConnectionLostError and failures.is_timeout(error):
            return self.stall_error(action)
        return converted

    async def probe(self) -> None:
        """A listing, as the response to a HEAD has no reason. One that is denied proves the key."""
        with suppress(RemotePermissionError):
            arguments = {"MaxKeys": 1, "Prefix": posixpath.join(self._settings.directory, "")}
            await self._ask("connect", None, "list_objects_v2", "Name", **arguments)

    async def put(self, key: str, data: bytes, file_id: str, *, replace: bool) -> None:
        await self._land(key, "put_object", replace, Body=data, Metadata={_ID_KEY: file_id})

    async def start_upload(self, key: str, file_id: str) -> str:
        """Returns the upload's id."""
        method, metadata = "create_multipart_upload", {_ID_KEY: file_id}
        return str(
            (await self._ask("open", key, method, "UploadId", Metadata=metadata))["UploadId"]
        )

    async def put_part(self, path: str, number: int, data: bytes, old: Part | None = None) -> Part:
        """Sends nothing if the part `old` has these bytes."""
        if old and old.md5 == await self.call("read", path, lambda: _md5(data)):
            return old
        response = await self._ask(
            "write", path, "upload_part", "ETag", PartNumber=number, Body=data
        )
        return Part(number, response["ETag"], response["ContentMD5"])

    async def complete(self, path: str, parts: Sequence[Part], *, replace: bool) -> None:
        listed = {"Parts": [{"PartNumber": part.number, "ETag": part.etag} for part in parts]}
        await self._land(path, "complete_multipart_upload", replace, MultipartUpload=listed)

    async def get(self, key: str, most: int) -> bytes | None:
        """None if the object has more than `most` bytes."""
        response = await self._ask("read", key, "get_object", "Body")

        def read() -> bytes | None:
            with response["Body"] as body:
                return bytes(body.read()) if response.get("ContentLength", 0) <= most else None

        return await self.call("read", key, read)

    async def remove(self, path: str) -> None:
        method = "abort_multipart_upload" if _SEPARATOR in path else "delete_object"
        await self._ask("remove", path, method, "ResponseMetadata")

    async def stat(self, path: str) -> DirEntry:
        """`unique` is the `file_id` that the object was written with."""
        if _SEPARATOR in path:
            found = await self._ask("stat", path, "list_parts", "ResponseMetadata", MaxParts=1)
        else:
            try:
                found = await self._ask("stat", path, "head_object", "ETag")
            except failures.UnexplainedError:
                await self.probe()  # raises with the reason, such as an expired token
                raise
        metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
        name, size = posixpath.basename(path), found.get("ContentLength")
        return DirEntry(name, EntryType.FILE, size, None, unique=metadata.get(_ID_KEY))

    async def unfinished_uploads(self, prefix: str) -> AsyncIterator[tuple[str, float]]:
        """The path of each, and its age in seconds by the store's clock."""
        method, page = "list_multipart_uploads", {"Prefix": prefix}
        while True:
            found = await self._ask("list", None, method, "ResponseMetadata", **page)
            for upload in found.get("Uploads", ()):
                if _SEPARATOR not in (key := upload["Key"]) and key.startswith(prefix):
                    yield upload_path(key, upload["UploadId"]), _age(found, upload.get("Initiated"))
            after = {name: found.get(f"Next{name}") for name in ("KeyMarker", "UploadIdMarker")}
            following = page | {name: marker for name, marker in after.items() if marker}
            if not found.get("IsTruncated") or following == page:
                return
            page = following

    async def part_ages(self, path: str) -> AsyncIterator[float]:
        """The age of each part of an upload, in seconds by the store's clock."""
        after = 0
        while True:
            found = await self._ask("list", path, "list_parts", "Key", PartNumberMarker=after)
            for part in found.get("Parts", ()):
                yield _age(found, part.get("LastModified"))
            if not found.get("IsTruncated") or found.get("NextPartNumberMarker", 0) <= after:
                return
            after = found["NextPartNumberMarker"]

    async def _land(self, path: str, method: str, replace: bool, **arguments: Any) -> None:
        """Raises `RemoteExistsError` if the key is taken, unless the store cannot check that."""
        if not replace and self._connector.has_conditional_writes:
            with suppress(RemoteUnsupportedError):
                await self._ask("rename", path, method, "ETag", IfNoneMatch="*", **arguments)
                return
        if not replace and await self.find(key_of(path)):
            raise RemoteExistsError(f"writing {key_of(path)}: it exists")
        await self._ask("rename", path, method, "ETag", **arguments)
        self._connector.has_conditional_writes &= replace

    async def find(self, path: str) -> DirEntry | None:
        try:
            return await self.stat(path)
        except RemoteNotFoundError:
            return None

    async def _ask(
        self, operation: str, path: str | None, method: str, proof: str, **arguments: Any
    ) -> dict[str, Any]:
        """The response must have the field `proof`, as any web server can respond with 200."""
        key, _, upload_id = (path or "").partition(_SEPARATOR)
        named = {"Bucket": self._settings.bucket, "Key": key, "UploadId": upload_id}
        arguments |= {name: value for name, value in named.items() if value}
        shown = key or self.bucket

        def request() -> dict[str, Any]:
            digest = {"ContentMD5": _md5(arguments["Body"])} if "Body" in arguments else {}
            response = getattr(self._connector.client, method)(**arguments, **digest)
            if proof not in response:
                raise ConnectionLostError(f"{describe(operation, shown)}: {failures.NOT_S3}")
            return {**response, **digest}

        extra_secs = len(arguments.get("Body", b"")) / _SLOWEST_RATE
        extra_secs += _COMPLETE_SECS * ("MultipartUpload" in arguments)
        return await self.call(operation, shown, request, extra_secs)

    def ends_session(self, error: RemoteError, operation: str) -> bool:
        """A part whose connection breaks is sent again, while the other uploads go on."""
        is_reset = type(error) is ConnectionLostError and error.cause is Cause.CONNECTION
        return super().ends_session(error, operation) and not (is_reset and operation == "write")

    def action(self, operation: str, path: str) -> str:
        return describe("write" if operation == "rename" else operation, path)

    async def make_folder(self, path: str) -> None:
        _unsupported()

    async def remove_folder(self, path: str) -> None:
        _unsupported()

    async def create(self, path: str, *, exclusive: bool = False) -> UploadHandle:
        _unsupported()

    async def write_and_close(
        self,
        handle: UploadHandle,
        chunks: AsyncIterable[bytes],
        window: int,
        mode: int | None = None,
    ) -> None:
        _unsupported()

    async def rename(self, old: str, new: str) -> None:
        _unsupported()

    async def sha256(self, path: str, size: int) -> str:
        _unsupported()

    def list(self, folder: str) -> AsyncIterator[DirEntry]:
        _unsupported()


def _unsupported() -> NoReturn:
    raise RemoteUnsupportedError("a bucket has no folders, open files or rename")


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _age(response: dict[str, Any], time: Any) -> float:
    """Infinite if the store gives no time for it."""
    try:
        now = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"][:29])
    except (KeyError, ValueError):
        raise ServerRefusalError("listing uploads: the store's response has no Date") from None
    return float("inf") if time is None else float(now.timestamp() - time.timestamp())
