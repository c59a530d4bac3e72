"""The settings that say when a source's files arrive, and where they go afterwards."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, ValidationInfo

from .types import Settings, Text


class MoveTo(Settings):
    """Moves each file that was read."""

    move_to: Text
    """The folder to move files into, without their subfolders; absolute or under the user's home.
    It is made if missing. A second `a.csv` becomes `a-2.csv`."""


def _after_read(given: Any, info: ValidationInfo) -> str | MoveTo:
    if isinstance(given, dict):
        return MoveTo.model_validate(given, context=info.context)
    if given not in ("keep", "delete"):
        raise ValueError("must be keep, delete or {moveTo: FOLDER}")
    return str(given)


_Action = Literal["keep", "delete"] | MoveTo
AfterReadAction = Annotated[_Action, PlainValidator(_after_read, json_schema_input_type=_Action)]
