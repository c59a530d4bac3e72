"""Connects and logs in to an FTP or FTPS server. Everything here blocks."""

import ftplib
import re
import select
import socket
import ssl

from ...config.credentials import CredentialError
from ...config.destination import FtpDestination, FtpsDestination
from ...config.ftp import FtpsAccount
from ...config.source import FtpSource, FtpsSource
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ..reconnect import hash_secrets
from .proxied import ProxiedFtp

FtpSettings = FtpSource | FtpsSource | FtpDestination | FtpsDestination

FTP_ERRORS = (ftplib.Error, OSError, EOFError)
_SAYS_TOO_MANY = re.compile(
    r"(?is)(?!.*(fail|attempt|incorrect)).*\b(too many|max|limit|already).*"
    r"(connect|client|session|users|hosts)|.*(connection|session)s? limit"
)
_KEEPALIVE_SECS = 30


class _Ftps(ftplib.FTP_TLS, ProxiedFtp):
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
        data, size = ProxiedFtp.ntransfercmd(self, cmd, rest)
        assert isinstance(self.sock, ssl.SSLSocket)
        data.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        session = self.sock.session
        return self.context.wrap_socket(data, server_hostname=self.host, session=session), size


def to_wire(text: str) -> str:
    """UTF-8 bytes as Latin-1 text. ftplib runs in Latin-1, so names need not be valid UTF-8."""
    return text.encode(errors="surrogateescape").decode("latin-1")


def from_wire(text: str) -> str:
    return text.encode("latin-1").decode(errors="surrogateescape")


def is_ready(sock: socket.socket, event: int, seconds: float = 0) -> bool:
    """Waits for the socket. Unlike `select.select`, it works with more than 1,024 open files."""
    poll = select.poll()
    poll.register(sock, event)
    return bool(poll.poll(seconds * 1000))


def credentials_hash(settings: FtpSettings) -> int:
    """A value that changes when one of the secrets does."""
    return hash_secrets(settings.password, proxy=settings.proxy)


def tls_context(settings: FtpsAccount) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        not_pem = isinstance(error, ssl.SSLError)
        reason = "holds no certificate in PEM" if not_pem else error.strerror
        raise ServerRefusalError(f"caFile: {reason}", Cause.HOST_KEY, permanent=True) from None
    if not settings.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def new_client(settings: FtpSettings, context: ssl.SSLContext | None) -> ProxiedFtp:
    """A client that is not connected yet."""
    if not isinstance(settings, FtpsAccount):
        return ProxiedFtp(encoding="latin-1")
    ftp = _Ftps(context=context, encoding="latin-1")
    ftp.implicit = settings.tls == "implicit"
    return ftp


def connect(ftp: ProxiedFtp, settings: FtpSettings) -> None:
    port = settings.port or (990 if isinstance(ftp, _Ftps) and ftp.implicit else 21)
    ftp.proxy = settings.proxy
    try:
        ftp.open(settings.host, port, settings.connect_timeout_secs)
        if isinstance(ftp, _Ftps) and not ftp.implicit:
            ftp.auth()
        _log_in(ftp, settings)
        if isinstance(ftp, _Ftps):
            ftp.prot_p()
        ftp.voidcmd("TYPE I")
    except (*FTP_ERRORS, UnicodeError) as error:
        raise _explain(error, settings, port) from None
    assert ftp.sock
    ftp.timeout = settings.stall_after_secs
    ftp.sock.settimeout(ftp.timeout)
    ftp.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The control connection is silent during a long transfer, so a firewall might drop it.
    ftp.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        ftp.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECS)


def _log_in(ftp: ftplib.FTP, settings: FtpSettings) -> None:
    password = ""
    try:
        password = to_wire(settings.password.read()) if settings.password else ""
        ftp.login(to_wire(settings.username), password)
        return
    except CredentialError as error:
        message = f"password: {error}"
    except ValueError:
        message = "password: must be one line"
    except ftplib.error_perm as error:
        reply = str(error).replace(password, "***") if password else str(error)
        if _SAYS_TOO_MANY.match(reply):  # ProFTPD's code for that is a wrong password's, 530
            raise ConnectionLostError(f"no connection: {reply[:200]!r}") from None
        message = (
            f"the server refused user {settings.username}: {reply[:200]!r}. "
            "Check username and password, and whether the server wants type ftps"
        )
    raise ServerRefusalError(message, Cause.SIGN_IN, permanent=True)


def _explain(error: Exception, settings: FtpSettings, port: int) -> RemoteError:
    if isinstance(error, ssl.SSLCertVerificationError):
        message = f"the server's certificate is not trusted: {error.verify_message}"
        hint = "Check that host is the name in it; for a private authority, set caFile"
        return ServerRefusalError(f"{message}. {hint}", Cause.HOST_KEY, permanent=True)
    reason = getattr(error, "strerror", None) or str(error)[:200] or "the server hung up"
    origin = "the proxy" if settings.proxy else "this machine"
    return ConnectionLostError(
        f"no connection: {reason}. Check that {origin} can reach host {settings.host} "
        f"on port {port}, and that type and tls are what the server speaks"
    )
