"""The types of source. Each adds its connection's settings to `SourceSettings`."""

from typing import Annotated, Literal

from pydantic import Field

from .arrivals import MoveTo
from .ftp import FtpAccount, FtpsAccount
from .hosted import HostedSource
from .loads import ControlFiles, Table
from .source_settings import FolderPrefix, SourceSettings
from .ssh import SshSettings

__all__ = ["ControlFiles", "FolderPrefix", "MoveTo", "SourceSettings", "Table"]


class SftpSource(SourceSettings, SshSettings):
    """A source on an SFTP server."""

    type: Literal["sftp"]
    """Selects SFTP."""


class FtpSource(SourceSettings, FtpAccount):
    """A source on a plain FTP server."""

    type: Literal["ftp"]
    """Selects plain FTP, which encrypts nothing."""


class FtpsSource(SourceSettings, FtpsAccount):
    """A source on an FTP server with TLS."""

    type: Literal["ftps"]
    """Selects FTP over TLS."""


AnySource = Annotated[
    SftpSource | FtpSource | FtpsSource | HostedSource, Field(discriminator="type")
]
