"""Opens a session to a destination's server, in the protocol that its `type` names."""

from collections.abc import Awaitable, Callable

from ...config.destination import AnyServerDestination
from ...remote.sftp.watchdog import CallObserver
from ...remote.ssh import connect
from ...remote.upload_session import UploadSession

CONNECT_SECS = 30

OpenSession = Callable[[AnyServerDestination, CallObserver], Awaitable[UploadSession]]


async def open_session(settings: AnyServerDestination, observer: CallObserver) -> UploadSession:
    stall_secs = settings.stall_after_secs
    return await connect.open_session(settings, min(CONNECT_SECS, stall_secs), stall_secs, observer)


def credentials_hash(settings: AnyServerDestination) -> int:
    """A value that changes when one of the secrets does."""
    return connect.credentials_hash(settings)
