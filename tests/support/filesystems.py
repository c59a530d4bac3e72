"""Opening the product's stores on test servers."""

from contextlib import aclosing

from pydantic import TypeAdapter

from app.config.source import AnySource
from app.remote.ftp.ftp_fs import FtpFileSystem
from app.remote.sftp.sftp_fs import SftpFileSystem

_SOURCE = {"id": "outbox", "destination": "partner", "paths": ["*"], "format": "blob"}


def store_on(server, **overrides):
    given = server.settings(directory=None, **_SOURCE, **overrides)
    settings = TypeAdapter(AnySource).validate_python(given)
    return SftpFileSystem(settings) if settings.type == "sftp" else FtpFileSystem(settings)


async def download(store, path, start=0, end=2**25):
    async with aclosing(store.read(path, start, end)) as chunks:
        return await rest_of(chunks)


async def rest_of(chunks):
    return b"".join([chunk async for chunk in chunks])
