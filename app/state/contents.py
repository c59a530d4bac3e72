"""The digests of the files that a source has delivered, for `skipIdentical`."""

from .sqlite import StateDatabase

PATH_ERRORS = "surrogatepass"  # a path need not be UTF-8
_RECENT = 10_000


class DeliveredContents:
    """They stay when their files leave the server, and take about 100 bytes of disk each."""

    def __init__(self, database: StateDatabase, source: str) -> None:
        self._database = database
        self._source = source
        self._recent: dict[bytes, str] = {}
        """Holds all that may not be committed yet, so that a look-up needs no commit."""

    def find(self, digest: bytes) -> str | None:
        """The path of the file that was delivered with this digest."""
        if digest in self._recent:
            return self._recent[digest]
        query = "SELECT path FROM contents WHERE source = ? AND digest = ?"
        rows = self._database.read(query, self._source, digest, flush=len(self._recent) >= _RECENT)
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        return rows[0][0].decode(errors=PATH_ERRORS) if rows else None

    def add(self, digest: bytes, path: str) -> None:
        self._recent[digest] = path
        row = self._source, digest, path.encode(errors=PATH_ERRORS)
        self._database.write("INSERT OR IGNORE INTO contents VALUES (?, ?, ?)", *row)

    def forget_all(self) -> None:
        self._recent.clear()
        self._database.write("DELETE FROM contents WHERE source = ?", self._source)
        self._database.commit()
