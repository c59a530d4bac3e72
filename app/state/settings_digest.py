"""Digests of the settings whose change may fix a failed file. Others, such as timeouts, cannot."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import __version__
from ..config.columns import ColumnRules
from ..config.destination import AnyDestination
from ..config.source import SourceSettings
from ..config.source_format import FileSettings
from ..config.types import Settings

_CHECKS = {*ColumnRules.model_fields, "field", "add_fields", "decrypt"}
_PARSING = FileSettings.model_fields.keys() - _CHECKS
_OF_SOURCE = _CHECKS | {"prefix", "record_prefixes"}
_OF_DESTINATION = {
    *ColumnRules.model_fields,
    *("type", "format", "field", "newlines", "csv", "compression", "prefix", "extension"),
    *("max_object_bytes", "buffer_bytes", "file_per_batch", "url", "headers", "max_batch_bytes"),
}


class SettingsDigest(NamedTuple):
    """Stored with a source's state. When it differs at a start, failed files are tried again."""

    parsing: str
    """How bytes become records. After a change, a position in the file means nothing."""
    checks: str
    """Which records are accepted."""
    release: str = __version__


def settings_digest(
    source: SourceSettings, destinations: Iterable[AnyDestination]
) -> SettingsDigest:
    parsing = [_non_defaults(source, _PARSING)]
    checks: list[Any] = [_non_defaults(source, _OF_SOURCE)]
    checks += [_non_defaults(destination, _OF_DESTINATION) for destination in destinations]
    checks += [source.decrypt.private_key.read_bytes()] if source.decrypt else []
    tables: list[ColumnRules] = [source]
    if loads := source.control_files:
        checks.append(_non_defaults(loads, {"api_key", "tables"}))
        tables += loads.tables.values()
    if source.header is False:  # the declared columns name the cells
        parsing += [[column.name for column in table.columns or ()] for table in tables]
    return SettingsDigest(_digest(parsing), _digest(checks))


def _non_defaults(settings: Settings, names: set[str]) -> Any:
    """Leaves out defaults, so that a release which adds a setting changes no digest."""
    return settings.model_dump(include=names, exclude_defaults=True, warnings=False)


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()
