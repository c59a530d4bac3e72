"""Temporary files that are left on the server, until they are removed."""

from ... import logs
from ...errors import RemoteError
from ...remote.base import RemoteNotFoundError
from ...remote.sftp.session import SftpSession
from ..health import Health
from .directory import RemoteDirectory

MAX_TRACKED = 10_000


class Orphans:
    def __init__(self, site: RemoteDirectory, health: Health) -> None:
        self._site = site
        self._health = health
        self._to_remove: dict[str, None] = {}
        self._known: set[str] = set()
        """Known to be on the server, rather than only suspected."""

    async def discard(self, session: SftpSession | None, path: str, *, certain: bool) -> None:
        """Removes our own temporary file now, or else remembers it for a later connection."""
        try:
            if session:
                await session.remove(self._site.remote(path))
                return
        except RemoteNotFoundError:
            return
        except RemoteError:
            pass
        self.track(path, certain=certain, remove=True)

    def track(self, path: str, *, certain: bool, remove: bool) -> None:
        if remove and len(self._to_remove) < MAX_TRACKED:
            self._to_remove[path] = None
        if certain and path not in self._known and len(self._known) < MAX_TRACKED:
            self._known.add(path)
            self._health.orphans = len(self._known)
            logs.warning(
                "a temporary file is left on the server",
                destination=self._health.destination,
                path=path,
            )

    def forget_reported(self, still_there: set[str]) -> None:
        """Stops counting files that a sweep only reported, and no longer finds."""
        self._known &= still_there | self._to_remove.keys()
        self._health.orphans = len(self._known)

    async def remove_all(self, session: SftpSession) -> None:
        for path in list(self._to_remove):
            try:
                await session.remove(self._site.remote(path))
                self._health.metrics.orphans_removed.inc()
            except RemoteNotFoundError:
                pass
            except RemoteError:
                continue
            del self._to_remove[path]
            self._known.discard(path)
            self._health.orphans = len(self._known)
