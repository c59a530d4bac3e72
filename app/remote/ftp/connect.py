"""Connects and signs in to an FTP or FTPS server. Everything here blocks."""

import ftplib
import socket
import ssl

from ...config.credentials import CredentialError
from ...config.source import FtpSource, FtpsSource
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError

FAULTS = (ftplib.Error, OSError, EOFError)


class _Ftps(ftplib.FTP_TLS):
    """Adds what servers demand and ftplib lacks: implicit TLS, and reuse of the TLS session."""

    implicit = False

    def getresp(self) -> str:
        if self.implicit and not isinstance(self.sock, ssl.SSLSocket):
            assert self.sock
            assert self.file
            self.file.close()
            self.sock = self.context.wrap_socket(self.sock, server_hostname=self.host)
            self.file = self.sock.makefile("r", encoding=self.encoding)
        return super().getresp()

    def ntransfercmd(
        self, cmd: str, rest: int | str | None = None
    ) -> tuple[socket.socket, int | None]:
        data, size = ftplib.FTP.ntransfercmd(self, cmd, rest)  # noqa: S321
        assert isinstance(self.sock, ssl.SSLSocket)
        data.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        session = self.sock.session
        return self.context.wrap_socket(data, server_hostname=self.host, session=session), size


def to_wire(text: str) -> str:
    """ftplib is told Latin-1, which passes any bytes, so a name that is not UTF-8 fails nothing."""
    return text.encode(errors="surrogateescape").decode("latin-1")


def from_wire(text: str) -> str:
    return text.encode("latin-1").decode(errors="surrogateescape")


def lost(doing: str) -> RemoteError:
    return ConnectionLostError(f"{doing}: the connection was lost", Cause.CONNECTION)


def tls_context(settings: FtpsSource) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        fault = "holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise ServerRefusalError(f"caFile: {fault}", Cause.HOST_KEY, permanent=True) from None
    if not settings.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def dial(settings: FtpSource | FtpsSource, context: ssl.SSLContext | None) -> ftplib.FTP:
    ftp = ftplib.FTP(encoding="latin-1")  # noqa: S321 - the user chose plain FTP
    port = 21
    if isinstance(settings, FtpsSource):
        ftp = _Ftps(context=context, encoding="latin-1")
        ftp.implicit = settings.tls == "implicit"
        port = 990 if ftp.implicit else port
    port = settings.port or port
    try:
        ftp.connect(settings.host, port, settings.connect_timeout_secs)
        if isinstance(ftp, _Ftps) and not ftp.implicit:
            ftp.auth()
        _sign_in(ftp, settings)
        if isinstance(ftp, _Ftps):
            ftp.prot_p()
        ftp.voidcmd("TYPE I")
    except (*FAULTS, UnicodeError, RemoteError) as error:
        ftp.close()
        raise _explain(error, settings, port) from None
    assert ftp.sock
    ftp.timeout = settings.stall_after_secs
    ftp.sock.settimeout(ftp.timeout)
    ftp.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ftp


def _sign_in(ftp: ftplib.FTP, settings: FtpSource | FtpsSource) -> None:
    password = ""
    try:
        password = to_wire(settings.password.read()) if settings.password else ""
        ftp.login(to_wire(settings.username), password)
    except CredentialError as error:
        raise ServerRefusalError(f"password: {error}", Cause.SIGN_IN, permanent=True) from None
    except ValueError:
        raise ServerRefusalError(
            "password: must be one line", Cause.SIGN_IN, permanent=True
        ) from None
    except ftplib.error_perm as error:
        answer = str(error).replace(password, "***") if password else str(error)
        raise ServerRefusalError(
            f"the server refused user {settings.username}: {answer[:200]!r}. "
            "Check username and password, and whether the server wants type ftps",
            Cause.SIGN_IN,
            permanent=True,
        ) from None


def _explain(error: Exception, settings: FtpSource | FtpsSource, port: int) -> RemoteError:
    if isinstance(error, RemoteError):
        return error
    if isinstance(error, ssl.SSLCertVerificationError):
        return ServerRefusalError(
            f"the server's certificate is not trusted: {error.verify_message}. "
            "Check that host is the name in it; for a private authority, set caFile",
            Cause.HOST_KEY,
            permanent=True,
        )
    reason = getattr(error, "strerror", None) or str(error)[:200] or "the server hung up"
    return ConnectionLostError(
        f"no connection: {reason}. Check that this machine can reach host {settings.host} "
        f"on port {port}, and that type and tls are what the server speaks",
        Cause.CONNECTION,
    )
