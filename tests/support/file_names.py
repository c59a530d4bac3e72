"""Names for tests that use an encoder or an uploader without a destination."""

from app.templates import FileInfo, NameOrigin


def any_file():
    return FileInfo("", "file")


def named(prefix, name):
    return FileInfo(prefix, name, NameOrigin.CLIENT)
