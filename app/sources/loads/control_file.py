"""Reads a `.ctl` file. No message repeats a line of it, as any line may hold the API key."""

import codecs
import hmac

from ...errors import MalformedError

MAX_BYTES = 2**16

_REQUIRED = ("uploadFilename", "userAPIKey", "runTaskJob", "targetTableName")
_KNOWN = {name.lower(): name for name in (*_REQUIRED, "maxErrorCount", "userName")}
_MOST_ERRORS = 1_000_000


class LoadRequest:
    def __init__(self, data: bytes, api_key: str) -> None:
        """Raises if it is not lines of `name=value`. Names that are not known are ignored."""
        self._api_key = api_key.strip()
        self.fields: dict[str, str] = {}
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if utf16 else "utf-8-sig")
        except UnicodeDecodeError:
            raise MalformedError("the control file is not UTF-8 text") from None
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                self._add(number, line)

    def shown(self, name: str) -> str | None:
        """A value that is safe to store, even if a key was pasted into the wrong field."""
        value = self.fields.get(name)
        for key in filter(None, (self._api_key, self.fields.get("userAPIKey"))):
            # A short wrong key, such as `x`, is no secret and would garble every name.
            if value and (key == self._api_key or len(key) >= 8):
                value = value.replace(key, "[key]")
        return value

    def check(self) -> None:
        if missing := [name for name in _REQUIRED if not self.fields.get(name)]:
            raise MalformedError(f"the control file lacks {', '.join(missing)}")
        if not hmac.compare_digest(self.fields["userAPIKey"].encode(), self._api_key.encode()):
            raise MalformedError("userAPIKey is wrong")

    def max_errors(self, otherwise: int) -> int:
        text = self.fields.get("maxErrorCount") or str(otherwise)
        if not (text.isascii() and text.isdecimal() and len(text) < 20):
            raise MalformedError("maxErrorCount must be a whole number, such as 1000")
        return min(int(text), _MOST_ERRORS)

    def _add(self, number: int, line: str) -> None:
        given, equals, value = map(str.strip, line.partition("="))
        if not equals:
            raise MalformedError(f"line {number} of the control file is not name=value")
        name = _KNOWN.get(given.lower())
        if name and self.fields.setdefault(name, value) != value:
            raise MalformedError(f"the control file gives {name} twice")


def is_control_file(path: str) -> bool:
    return path.lower().endswith(".ctl")
