"""Opens a session to a destination's server, in the protocol that its `type` names."""

from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from ...config.destination import AnyServerDestination
from ...errors import RemoteError
from ...remote.ftp import connect as ftp
from ...remote.ftp.session import FtpSession
from ...remote.local.session import LocalSession
from ...remote.reconnect import hash_secrets
from ...remote.sftp.watchdog import CallObserver
from ...remote.ssh import connect as ssh
from ...remote.threaded_session import OwnThreads
from ...remote.upload_session import UploadSession

OpenSession = Callable[[AnyServerDestination, CallObserver], Awaitable[UploadSession]]

_SPARE_THREADS = 4
_threads: WeakValueDictionary[tuple[str, str], OwnThreads] = WeakValueDictionary()


async def open_session(settings: AnyServerDestination, observer: CallObserver) -> UploadSession:
    if settings.type == "directory":
        session = LocalSession(settings, threads_of(settings), observer)
        await session.probe()
        return session
    assert settings.type != "s3", "S3Uploader opens its own"
    if settings.type != "sftp":
        return await FtpSession(settings, observer).open()
    timeouts = settings.connect_timeout_secs, settings.stall_after_secs
    return await ssh.open_session(settings, *timeouts, observer)


def credentials_hash(settings: AnyServerDestination) -> int:
    """A value that changes when one of the secrets does."""
    if settings.type == "sftp":
        return ssh.credentials_hash(settings)
    if settings.type == "s3":
        return hash_secrets(settings.access_key, settings.secret_key, proxy=settings.proxy)
    return 0 if settings.type == "directory" else ftp.credentials_hash(settings)


def threads_of(settings: AnyServerDestination) -> OwnThreads:
    """All sessions of a destination share them, so a hung disk holds a bounded number."""
    threads = OwnThreads(2 * settings.parallel_files + settings.in_flight + _SPARE_THREADS)
    return _threads.setdefault((settings.id, settings.directory), threads)


def key_errors(settings: AnyServerDestination) -> list[str]:
    """What is wrong with the keys or certificates that the settings name."""
    try:
        if settings.type == "ftps":
            ftp.tls_context(settings)
    except RemoteError as error:
        return [str(error)]
    return ssh.key_errors(settings) if settings.type == "sftp" else []
