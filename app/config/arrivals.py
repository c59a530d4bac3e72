"""The settings that say when a source's files arrive, and where they go afterwards."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationInfo

from ..templates import Field, parse_template
from .queue import OptionalCron
from .types import Settings, Text, TimeZone, refuse_unquoted_template


def _has_only_time_codes(folder: str) -> str:
    if fields := parse_template(folder, lenient=True).fields:
        raise ValueError(f"may hold time codes such as %Y%m%d, but not {{{fields[0].name}}}")
    return folder


class MoveTo(Settings):
    """Moves files into a folder on the source's server."""

    move_to: Annotated[Text, AfterValidator(_has_only_time_codes)]
    """The folder to move files into, without their subfolders; absolute or under the user's home.
    Time codes, as in `done/%Y/%m`, give the time of the move in `timezone`, and `%%` is a `%`. The
    folder is made if missing, and never read. A second `a.csv` becomes `a-2.csv`."""


def _action(*words: str) -> Any:
    """Validates one of `words`, or `{moveTo: FOLDER}`."""

    def validate(given: Any, info: ValidationInfo) -> str | MoveTo:
        if isinstance(given, dict):
            return MoveTo.model_validate(given, context=info.context)
        if given not in words:
            raise ValueError(f"must be {', '.join(words)} or {{moveTo: FOLDER}}")
        return str(given)

    return validate


_AfterRead = Literal["keep", "delete"] | MoveTo
_OnFailure = Literal["keep"] | MoveTo


class MarkerName(NamedTuple):
    """The `marker` setting: a field of the data file's name, if any, and the text around it."""

    before: str
    field: str = ""
    after: str = ""


def parse_marker(text: str) -> MarkerName:
    """Raises `ValueError` with advice."""
    parts = parse_template(text).parts
    fields = [part for part in parts if isinstance(part, Field)]
    if fields not in ([], [Field("name")], [Field("stem")]):
        raise ValueError('may hold either {name} or {stem}, once, as in "{name}.done"')
    at = parts.index(fields[0]) if fields else len(parts)
    before, after = ("".join(map(str, side)) for side in (parts[:at], parts[at + 1 :]))
    if not before + after:
        raise ValueError('needs text that tells a marker from a data file, as in "{name}.done"')
    if "/" in text:
        raise ValueError("is a name in the data file's own folder, so it holds no /")
    if {"*", "?"}.intersection(text):
        raise ValueError('is not a glob; write {name} for the file\'s name, as in "{name}.done"')
    if before.startswith(".") and not fields:
        raise ValueError(f'is a whole name; for an ending, write "{{name}}{text}"')
    return MarkerName(before, fields[0].name if fields else "", after)


def _is_marker(text: str) -> str:
    parse_marker(text)
    return text


_Marker = Annotated[Text, AfterValidator(_is_marker)]


class ArrivalSettings(Settings):
    """When files are looked for and expected, and what becomes of them."""

    exclude: list[Text] = []
    """Globs of files and folders to pass over. One that starts with `/` is compared with the whole
    path, and any other with the path's end, so `*.bak` and `old` apply in every folder."""
    marker: Annotated[_Marker | None, BeforeValidator(refuse_unquoted_template)] = None
    """The name of a [marker file](arrivals.md#marker-files), such as `"{name}.done"`, `"{stem}.ok"`
    or `_SUCCESS`. A file is read once its marker exists, and the marker is then deleted or moved
    with it."""
    schedule: OptionalCron = None
    """A [cron expression](queue.md#the-schedule) in `timezone`, in quotes. Files are read at its
    times, in place of every `pollIntervalSecs`."""
    expect: OptionalCron = None
    """A cron expression in `timezone`, in quotes. If no file has arrived between one of its times
    and the next, the source is [late](arrivals.md#late-files) until one does."""
    timezone: TimeZone = "UTC"
    """The IANA zone, such as `Europe/Berlin`, of `schedule`, `expect` and the time codes in
    `moveTo`. It does not apply to timestamps in the files."""
    after_read: Annotated[
        _AfterRead, PlainValidator(_action("keep", "delete"), json_schema_input_type=_AfterRead)
    ] = "keep"
    """What happens to a file on the source's server once all its records have landed."""
    on_failure: Annotated[
        _OnFailure, PlainValidator(_action("keep"), json_schema_input_type=_OnFailure)
    ] = "keep"
    """What happens to a file that has [failed](arrivals.md#failed-files). An outage of either
    server fails no file."""

    @property
    def move_folders(self) -> list[str]:
        """Each `moveTo`, with its time codes."""
        actions = self.after_read, self.on_failure
        return [action.move_to for action in actions if isinstance(action, MoveTo)]
