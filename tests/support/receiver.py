"""A web server on loopback that records each POST or PUT and responds from a script."""

import json
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.programs import LOOPBACK


@dataclass
class Post:
    """A request that the receiver got."""

    path: str
    headers: Message
    body: bytes
    time: float

    @property
    def records(self):
        return [json.loads(line) for line in self.body.splitlines()]


@dataclass
class Response:
    """A scripted response. With no status, the connection is closed instead."""

    status: int | None = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Receiver:
    """Sends the responses of `script` in order, and then `usual(post)`."""

    def __init__(self, *script, usual=lambda post: Response(), tls=None):
        self.script = list(script)
        self.usual = usual
        self.posts = []
        self._server = ThreadingHTTPServer((LOOPBACK, 0), _Handler)
        self._server.receiver = self
        self._server.handle_error = lambda *_: None  # clients may disconnect
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://{LOOPBACK}:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def header(self, name):
        return [post.headers[name] for post in self.posts]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers["Content-Length"]))
        post = Post(self.path, self.headers, body, time.monotonic())
        receiver.posts.append(post)
        response = receiver.script.pop(0) if receiver.script else receiver.usual(post)
        if response.status is None:
            self.close_connection = True
            return
        self.send_response(response.status)
        for name, value in {"Content-Length": len(response.body), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(response.body)

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *_):
        pass
