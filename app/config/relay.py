"""The settings that a source with `format: file`, and its destination, cannot have."""

from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from .destination import AnyDestination
from .http_destination import HttpDestination
from .source_format import FileSettings
from .source_settings import SourceSettings

_OF_RECORDS = {*FileSettings.model_fields, "record_prefixes"} - {"format", "decrypt", "compression"}


def relay_errors(source: SourceSettings, destinations: list[AnyDestination]) -> Iterator[str]:
    """Each error starts with the name of the source's setting that it is about."""
    relays = source.format == "file"
    if relays:
        yield from _own_errors(source)
    for destination in (one for one in destinations if one.id in source.destinations):
        start = f"destination: {destination.id}"
        if isinstance(destination, HttpDestination):
            if relays:
                remedy = "use one of another type, or format: blob to post each file as a record"
                yield f"{start} has type http, which takes no whole files; {remedy}"
        elif relays and destination.format != "file":
            yield f"{start} takes records, and this source gives whole files; set its format: file"
        elif destination.format == "file" and not relays:
            remedy = "set format: file on the source too, or use a destination without it"
            yield f"{start} has format: file, which takes no records; {remedy}"


def _own_errors(source: SourceSettings) -> Iterator[str]:
    changed = source.model_dump(include=_OF_RECORDS, exclude_defaults=True, warnings=False)
    for name in changed:
        yield f"{to_camel(name)}: format file reads no records; remove it, or choose another format"
    if source.compression not in ("auto", "none"):
        yield "compression: format file unpacks nothing; remove it. A destination can compress"
    if source.control_files:
        remedy = "to wait for a file that says another is complete, set marker instead"
        yield f"controlFiles: they load rows, and format file has none; {remedy}"
