"""What the response to a POST of records means, whichever client sent it."""

import http.client
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property

import msgspec

from ..errors import Cause, Hint

LONGEST_RETRY_AFTER = 3600.0


class Rejection(msgspec.Struct):
    """Why sftpost refused a record or a batch."""

    record: int | None = None
    field: str | None = None
    cause: str = ""
    detail: str = ""
    hints: list[Hint] = []


class ResponseFile(msgspec.Struct):
    """A file that a response lists."""

    path: str
    records: int


class ResponseBody(Rejection):
    """The members of any response from sftpost. Other servers' responses leave them empty."""

    id: str | None = None
    state: str = ""
    records: int | None = None
    files: list[ResponseFile] = []
    rejected: list[Rejection] = []
    landed: list[ResponseFile] = []
    unconfirmed: list[ResponseFile] = []
    file_name_repeats: bool = msgspec.field(default=False, name="fileNameRepeats")
    queue: dict[str, object] | None = None
    due_at: str | None = msgspec.field(default=None, name="dueAt")


@dataclass
class HttpResponse:
    """A response that we received from sftpost or another HTTP server."""

    status: int
    retry_after_header: str | None
    body: bytes

    def __str__(self) -> str:
        return f"{self.status} {http.client.responses.get(self.status, '')}".strip()

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_queued(self) -> bool:
        """Whether it is sftpost's 202. Other servers give a 202 for data that they have."""
        if self.status != 202:
            return False
        body = self.parsed
        return body.state == "queued" and len(body.id or "") == 16 and body.records is not None

    @property
    def is_retryable(self) -> bool:
        """Whether the same request may succeed later, with no change of settings."""
        if self.parsed.cause == Cause.UNCONFIRMED:
            return False
        return self.status in (408, 425, 429) or (self.status >= 500 and self.status != 501)

    @property
    def may_have_landed(self) -> bool:
        """Whether the server may have kept the records although it did not say so."""
        return self.status >= 500 and self.status not in (501, 503)

    @property
    def retry_after(self) -> float:
        """The seconds to wait, from either form of the header; 0 if it gives none."""
        text = (self.retry_after_header or "").strip()
        try:
            date = parsedate_tz(text)
            seconds = mktime_tz(date) - time.time() if date else float(text)
        except (ValueError, OverflowError):
            return 0.0
        return min(seconds, LONGEST_RETRY_AFTER) if seconds > 0 else 0.0

    @cached_property
    def parsed(self) -> ResponseBody:
        try:
            return msgspec.json.decode(self.body, type=ResponseBody)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return ResponseBody()
