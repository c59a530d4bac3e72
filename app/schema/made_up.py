"""Records that fit a destination's columns, for the example that `sftpost check` shows."""

import re
from datetime import timedelta

from ..config.columns import Column
from ..config.output import OutputSettings
from ..templates import EXAMPLE_TIME

_TEXT_LENGTH = 12


def made_up_record(settings: OutputSettings, number: int, space_bytes: int) -> dict[str, object]:
    """`number` is from 1 to 8. `space_bytes` is the size of a space in the file's encoding."""
    if not settings.columns:
        if settings.format in ("text", "bytes") and not settings.writes_originals:
            return {settings.field or "_raw": f"line {number}"}
        return {"id": number, "name": "example"}
    # Of several columns that read one field, the strictest comes last, and so gives the value.
    columns = sorted(settings.columns, key=lambda c: (c.type != "string", -_room(c, space_bytes)))
    values = {c.field: _value(c, number, _room(c, space_bytes)) for c in columns}
    return {column.field: values[column.field] for column in settings.columns if column.field}


def _room(column: Column, space_bytes: int) -> int:
    width = (column.width or 0) // space_bytes
    return min(filter(None, (width, column.max_length)), default=1000)


def _value(column: Column, number: int, room: int) -> object:
    """Text is the column's name, which labels the columns of a file without a header."""
    if column.type == "string":
        return (re.sub(r"[^A-Za-z0-9]", "", column.name) or "text")[: min(room, _TEXT_LENGTH)]
    if column.type in ("date", "timestamp"):
        time = EXAMPLE_TIME + timedelta(days=number - 1)
        return time.strftime(column.pattern or ("%F" if column.type == "date" else "%FT%TZ"))
    precision, scale = column.digits or (2, int(column.type == "float64" and room > 2))
    if scale:
        has_room = precision > scale and room > scale + 1
        return f"{number}.5" if has_room else f"0.{number:0{scale}}"
    return {"bool": number == 1, "bytes": "QQ=="}.get(column.type, number)
