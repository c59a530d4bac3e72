"""Parses the control file of a load."""

import codecs
import hmac
from enum import StrEnum

from ..errors import MalformedError

_MAX_ERROR_COUNT = 1_000_000
_MAX_STORED_CHARACTERS = 300
"""Of each value. The history keeps every load, even one with a wrong API key."""


class ControlKey(StrEnum):
    """The keys of a control file, as senders spell them. Letter case is ignored."""

    FILES = "uploadFilename"
    API_KEY = "userAPIKey"
    JOB = "runTaskJob"
    TABLE = "targetTableName"
    MAX_ERRORS = "maxErrorCount"
    USER = "userName"


_REQUIRED = (ControlKey.FILES, ControlKey.API_KEY, ControlKey.JOB, ControlKey.TABLE)
_BY_LOWER_CASE = {key.lower(): key for key in ControlKey}


class LoadRequest:
    """A control file's `name=value` lines. No error repeats one, as any may hold the API key."""

    def __init__(self, data: bytes, api_key: str) -> None:
        self._api_key = api_key.strip()
        self.values: dict[ControlKey, str] = {}
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if utf16 else "utf-8-sig")
        except UnicodeDecodeError:
            raise MalformedError("the control file is not UTF-8 text") from None
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if not line or line.startswith("#"):
                continue
            name, equals, value = map(str.strip, line.partition("="))
            if not equals:
                raise MalformedError(f"line {number} of the control file is not name=value")
            key = _BY_LOWER_CASE.get(name.lower())  # unknown names are ignored
            if key and self.values.setdefault(key, value) != value:
                raise MalformedError(f"the control file gives {key} twice")

    def redacted(self, key: ControlKey) -> str | None:
        """A value that is safe to store, even if an API key was pasted into the wrong field."""
        value = self.values.get(key)
        for secret in filter(None, (self._api_key, self.values.get(ControlKey.API_KEY))):
            # Leave a wrong key of under 8 characters, such as `x`: it would garble every name.
            if value and (secret == self._api_key or len(secret) >= 8):
                value = value.replace(secret, "[key]")
        if value and len(value) > _MAX_STORED_CHARACTERS:
            return f"{value[:_MAX_STORED_CHARACTERS]}..."
        return value

    def check(self) -> None:
        if missing := [key for key in _REQUIRED if not self.values.get(key)]:
            raise MalformedError(f"the control file lacks {', '.join(missing)}")
        given = self.values[ControlKey.API_KEY]
        if not hmac.compare_digest(given.encode(), self._api_key.encode()):
            raise MalformedError(f"{ControlKey.API_KEY} is wrong")

    def max_errors(self, default: int) -> int:
        text = self.values.get(ControlKey.MAX_ERRORS) or str(default)
        if not (text.isascii() and text.isdecimal() and len(text) < 20):
            raise MalformedError(f"{ControlKey.MAX_ERRORS} must be a whole number, such as 1000")
        return min(int(text), _MAX_ERROR_COUNT)
