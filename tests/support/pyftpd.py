"""The program that `ftp_servers.Pyftpdlib` runs. Its argument is the JSON of `serve`'s options."""

import json
import logging
import os
import sys

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.servers import FTPServer


def serve(address, account, uid, without, attributes, most_listed, listing_reply):
    base = TLS_FTPHandler if "certfile" in attributes else FTPHandler

    class Handler(base):
        authorizer = DummyAuthorizer()
        reply = None

        def pre_process_command(self, line, cmd, arg):
            print("command", cmd, flush=True)
            super().pre_process_command(line, cmd, arg)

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
