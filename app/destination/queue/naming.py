"""Names the files of a queue. With a schedule, `prefix` is filled in only when the run is known."""

import secrets
from dataclasses import dataclass

from ...templates import FileInfo
from ..naming import FileNamer, Stamp

STORED_PREFIX = "\x1f"
"""Stands for the setting `prefix` in the database. No client's prefix has a control character."""
_UNCHECKED_PREFIX = secrets.token_hex(8)
"""Stands for it until a batch has passed its checks. No client can guess it."""


@dataclass
class QueueNamer(FileNamer):
    """`new_file` takes a prefix from `prefix` or from `stored`."""

    is_scheduled: bool = False

    def prefix(self, record_type: str = "") -> str:
        filled = super().prefix(record_type)  # it checks the record type
        return _UNCHECKED_PREFIX if self.is_scheduled else filled

    def stored(self, prefix: str, tenant_prefix: str, record_type: str) -> str:
        """Records that name the destination's own, fixed prefix join those that name none."""
        is_fixed = all(
            isinstance(part, str) or part.name == "recordType" for part in self._prefix.parts
        )
        has_values = record_type or "recordType" not in self._prefix.names
        is_same = is_fixed and has_values and prefix == tenant_prefix + super().prefix(record_type)
        if self.is_scheduled and is_same:
            return tenant_prefix + STORED_PREFIX
        return prefix.replace(_UNCHECKED_PREFIX, STORED_PREFIX)

    def new_file(
        self,
        prefix: str,
        record_type: str,
        name: str | None = None,
        incoming: str = "",
        stamp: Stamp | None = None,
    ) -> FileInfo:
        stamp = stamp or self.new_stamp()
        if STORED_PREFIX in (prefix := prefix.replace(_UNCHECKED_PREFIX, STORED_PREFIX)):
            prefix = prefix.replace(STORED_PREFIX, self._prefix_at(stamp, record_type))
        return super().new_file(prefix, record_type, name, incoming, stamp)
