"""An S3 server on loopback: moto, with the refusals of real stores that it lacks, and faults."""

import io
import logging
import os
import re
import secrets
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs, unquote

from tests.support.programs import LOOPBACK, require

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
NO_AMBIENT_IDENTITY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}
_OPERATIONS = {
    # By the method, whether there is a key, and the query's `uploads` or `uploadId`.
    ("POST", True, "uploads"): "create",
    ("PUT", True, "uploadId"): "part",
    ("POST", True, "uploadId"): "complete",
    ("DELETE", True, "uploadId"): "abort",
    ("GET", True, "uploadId"): "list_parts",
    ("GET", False, "uploads"): "list_uploads",
    ("GET", False, ""): "list",
}


@dataclass
class Fault:
    """Replaces the response to a request. `after` lets the request take effect first."""

    operation: str
    error: tuple | None = None
    """The status, the code and any more XML. None drops the connection, unless `holds`."""
    after: bool = False
    times: int | None = 1
    skip: int = 0
    holds: bool = False
    then: Callable = bool
    """Called when it strikes."""
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)


class S3Server:
    """A context manager, for a whole test session. Each test takes a `new_bucket()`."""

    def __enter__(self):
        with ExitStack() as stack:
            environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
            stack.enter_context(patch.dict(os.environ, environment | NO_AMBIENT_IDENTITY, True))
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (self.folder / "access").write_text(ACCESS_KEY)
            (self.folder / "secret").write_text(SECRET_KEY)
            self._serve(stack)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    def _serve(self, stack):
        # These take a second to import, which only the tests of S3 should pay.
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._lock, self._buckets = create_backend_app("s3"), threading.Lock(), {}
        self.backend = s3_backends["123456789012"]["aws"]
        stack.callback(self.backend.reset)
        self.url = stack.enter_context(self.listening())
        self.port = int(self.url.rpartition(":")[2])

    @contextmanager
    def listening(self, tls=None):
        """Gives the URL of one more port. `tls` is the paths of a certificate and its key."""
        from werkzeug.serving import make_server

        server = make_server(LOOPBACK, 0, self._respond, threaded=True, ssl_context=tls)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://{LOOPBACK}:{server.port}"
        finally:
            server.shutdown()

    def new_bucket(self):
        bucket = Bucket(self, f"bucket-{secrets.token_hex(6)}")
        self._buckets[bucket.name] = bucket
        return bucket

    def _respond(self, environ, start_response):
        name, _, key = environ["RAW_URI"].partition("?")[0].lstrip("/").partition("/")
        query = parse_qs(environ["QUERY_STRING"], keep_blank_values=True)
        method = environ["REQUEST_METHOD"]
        kind = next((word for word in ("uploads", "uploadId") if word in query), "")
        operation = _OPERATIONS.get((method, bool(key), kind), method.lower())
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        bucket = self._buckets.get(name)
        fault = bucket and bucket.note(operation, unquote(key))
        is_refused = fault and not (fault.after or fault.holds)
        if fault and fault.holds and not fault.after:
            _strike(fault)
        with self._lock:  # moto does not make a conditional write atomic
            response = None if is_refused else self._from_moto(environ, bucket, query)
        if fault and (fault.after or not fault.holds):
            _strike(fault)
        if fault and not fault.holds:
            response = _error(*fault.error or (500, "Dropped"))
            if not fault.error:
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        if fault:
            fault.answered.set()
        return response(environ, start_response)

    def _from_moto(self, environ, bucket, query):
        from werkzeug.wrappers import Response

        key = re.search("Credential=([^/]*)", environ.get("HTTP_AUTHORIZATION", ""))
        if not key or key[1] != ACCESS_KEY:
            return _error(403, "InvalidAccessKeyId")
        if bucket and "uploadId" in query and query["uploadId"][0] not in bucket.model.multiparts:
            return _error(404, "NoSuchUpload")
        if bucket and "uploadId" in query and environ["REQUEST_METHOD"] == "POST":
            listed = environ["wsgi.input"].getvalue().count(b"<Part>")
            if listed != len(bucket.model.multiparts[query["uploadId"][0]].parts):
                return _error(400, "InvalidPart")  # as Ceph does
        if bucket and not bucket.has_conditional_writes:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        return Response.from_app(self._moto, environ, buffered=True)


def _strike(fault):
    fault.then()
    fault.reached.set()
    if fault.holds:
        fault.released.wait(120)


def _error(status, code, more=""):
    from werkzeug.wrappers import Response

    text = f"<Error><Code>{code}</Code><Message>Refused by the test</Message>{more}</Error>"
    return Response(
        text if code else "<html>Welcome</html>", status, content_type="application/xml"
    )


class Bucket:
    """One test's bucket. `requests` lists the operation and key of each request for it."""

    def __init__(self, server, name):
        self.server, self.name, self.port = server, name, server.port
        self.model = server.backend.create_bucket(name, "us-east-1")
        self.requests, self.faults = [], []
        self.has_conditional_writes = True
        self._lock = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for fault in self.faults:
            fault.released.set()
        for key in self.objects():
            self.delete(key)

    def settings(self, **overrides):
        folder = self.server.folder
        keys = {name + "Key": {"file": str(folder / name)} for name in ("access", "secret")}
        return {"type": "s3", "bucket": self.name, "endpoint": self.server.url} | keys | overrides

    def objects(self):
        """The bytes of each object by its key, straight from the server's memory."""
        return {key: self.model.keys[key].value for key in sorted(self.model.keys)}

    def unfinished(self):
        """The keys of the multipart uploads that are neither completed nor aborted."""
        return sorted(upload.key_name for upload in list(self.model.multiparts.values()))

    def put(self, key, content):
        self.server.backend.put_object(self.name, key, content)

    def delete(self, key):
        self.server.backend.delete_object(self.name, key)

    def copy_to(self, folder):
        """Downloads all objects with rclone."""
        options = {"PROVIDER": "Other", "ENDPOINT": self.server.url}
        options |= {"ACCESS_KEY_ID": ACCESS_KEY, "SECRET_ACCESS_KEY": SECRET_KEY}
        environment = {f"RCLONE_S3_{name}": value for name, value in options.items()}
        command = [require("rclone", "rclone"), "--config=", "copy", f":s3:{self.name}", folder]
        subprocess.run(command, env=environment | NO_AMBIENT_IDENTITY, check=True)

    def fail(self, operation, *error, **options):
        """`fail("part", 500, "InternalError")`. With no error, the connection is dropped."""
        self.faults.append(Fault(operation, error or None, **options))
        return self.faults[-1]

    def hold(self, operation, **options):
        return self.fail(operation, holds=True, **options)

    def note(self, operation, key):
        with self._lock:
            self.requests.append((operation, key))
            for fault in self.faults:
                if fault.operation == operation and fault.times != 0:
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.times = fault.times and fault.times - 1
                        return fault
        return None
