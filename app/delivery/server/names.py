"""Checks a data file's path, with room for its temporary name and its control file's."""

from ... import paths
from ...config.destination import ServerDestination
from ...errors import InvalidRecordError
from ...templates import FileInfo
from .control_file import control_file_of


def name_growth(settings: ServerDestination) -> int:
    """How many more bytes than usual an upload appends to a name."""
    control = settings.control_file
    return (
        (len(control.extension) if control and not control.name else 0)
        + max(0, len(settings.temp_extension or "") - len(f".{paths.TEMPORARY_EXTENSION}"))
        + len(paths.OLD_FILE_MARK) * settings.replaces
    )


def check_name(settings: ServerDestination, file: FileInfo) -> None:
    if problem := paths.prefix_problem(file.path, name_growth(settings)):
        raise InvalidRecordError(f"the path {file.path!r} {problem}")
    ending = settings.temp_extension
    if ending and file.name.lower().endswith(ending.lower()):
        raise InvalidRecordError(f"the name ends in {ending}, as only an unfinished file may")
    if settings.control_file:
        control_file_of(settings.control_file, file)
