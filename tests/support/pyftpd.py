"""The program that `ftp_servers.Pyftpdlib` runs. Its argument is the JSON of `serve`'s options."""

import json
import logging
import os
import shutil
import socket
import struct
import sys
import threading
from pathlib import Path

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.servers import FTPServer


def read_to_end(connection):
    with connection:
        connection.setblocking(True)
        while connection.recv(2**16):
            pass


def with_faults(base, faults, forbidden, in_use, collected):  # noqa: C901 - it counts the methods too
    """The handler class, changed as `Pyftpdlib` describes."""

    def is_due(fault):
        return faults[:1] == [fault] and faults.pop(0)

    class DataHandler(base.dtp_handler):
        def handle_read_event(self):
            if self.tot_bytes_received and is_due("stall"):
                print("stalled", flush=True)
                return self.del_channel()
            if self.tot_bytes_received and is_due("cut"):  # it still replies 226
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self._error = True  # so TLS is not ended cleanly
                return self.handle_close()
            if self.tot_bytes_received and is_due("swallow"):  # as a proxy that drops the rest does
                threading.Thread(target=read_to_end, args=[self.socket.dup()]).start()
                return self.handle_close()
            return super().handle_read_event()

    class Handler(base):
        dtp_handler = DataHandler

        def pre_process_command(self, line, cmd, arg):
            print("command", cmd, flush=True)
            if cmd in forbidden:
                return self.respond("550 Permission denied.")
            if cmd == "SIZE" and arg in in_use:
                return self.respond("451 The file is in use.")
            if is_due(f"lose the reply to {cmd}"):
                self.respond = lambda *_, **__: self.close()
            return super().pre_process_command(line, cmd, arg)

        def on_file_received(self, file):
            if is_due("short"):
                os.truncate(file, Path(file).stat().st_size - 1)
            if collected:
                shutil.move(file, collected)

    return Handler


def serve(address, account, uid, without, attributes, *, most_listed, listing_reply, **faults):
    base = with_faults(TLS_FTPHandler if "certfile" in attributes else FTPHandler, **faults)

    class Handler(base):
        authorizer = DummyAuthorizer()
        reply = None

        def push_dtp_data(self, data, isproducer=False, file=None, cmd=None):
            """Ends a listing with `listing_reply`, and after `most_listed` lines if it has more."""
            self.reply = None
            if cmd in ("NLST", "MLSD", "LIST") and listing_reply:
                whole = b"".join(iter(data.more, b"")) if isproducer else data
                lines = sorted(whole.splitlines(keepends=True), key=lambda line: line.split()[-1])
                if most_listed is None or len(lines) > most_listed:
                    self.reply = listing_reply
                data, isproducer = b"".join(lines[:most_listed]), False
            super().push_dtp_data(data, isproducer, file, cmd)

        def respond(self, resp, **options):
            is_end = resp.startswith("226 Transfer")
            super().respond(self.reply if is_end and self.reply else resp, **options)

    Handler.authorizer.add_user(*account, perm="elradfmwM")
    Handler.proto_cmds = {name: v for name, v in base.proto_cmds.items() if name not in without}
    for name, value in attributes.items():
        setattr(Handler, name, value)
    logging.basicConfig(level=logging.WARNING)
    server = FTPServer(tuple(address), Handler)
    os.setuid(uid)
    server.serve_forever()


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
