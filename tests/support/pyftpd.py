"""The program that `ftp_servers.Pyftpdlib` runs. Its argument is the JSON of `serve`'s options."""

import json
import logging
import os
import sys

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.servers import FTPServer


def serve(address, account, uid, without, attributes):
    base = TLS_FTPHandler if "certfile" in attributes else FTPHandler

    class Handler(base):
        authorizer = DummyAuthorizer()

        def pre_process_command(self, line, cmd, arg):
            print("command", cmd, flush=True)
            super().pre_process_command(line, cmd, arg)

    Handler.authorizer.add_user(*account, perm="elradfmw")
    Handler.proto_cmds = {name: v for name, v in base.proto_cmds.items() if name not in without}
    for name, value in attributes.items():
        setattr(Handler, name, value)
    logging.basicConfig(level=logging.WARNING)
    server = FTPServer(tuple(address), Handler)
    os.setuid(uid)
    server.serve_forever()


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
