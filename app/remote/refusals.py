"""The refusals of an SFTP or FTP server that callers tell apart."""

from ..errors import Cause, ServerRefusalError


class RemoteNotFoundError(ServerRefusalError):
    """There is no such file or folder."""

    cause, permanent = Cause.NO_DIRECTORY, True


class RemotePermissionError(ServerRefusalError):
    """The account may not do that."""

    cause, permanent = Cause.PERMISSION, True


class RemoteExistsError(ServerRefusalError):
    """The file or folder exists already."""


class RemoteUnsupportedError(ServerRefusalError):
    """The server does not support the operation."""

    permanent = True
