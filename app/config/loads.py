"""The settings of loads: a source's control files, and the tables that they may name."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .columns import ColumnRules, sql_name_error
from .credentials import Credential
from .types import Between, Id, Settings, Text


class Table(ColumnRules):
    """A table that control files may load rows into."""

    destination: Id | None = None
    """The id of the destination for its rows; by default the source's. The table's name is sent as
    the record type, so each CSV, Parquet or Avro file holds one table."""
    column_names: Literal["any", "sql"] = "sql"
    """As for other declared columns, but `sql` by default. `any` allows every column name."""
    max_error_count: Annotated[int, Between(0, 1_000_000)] = 1000
    """How many bad rows a load may leave out, unless its control file gives a number."""

    @property
    def may_be_fixed_input(self) -> bool:
        return True


def _valid_names(tables: dict[str, Table]) -> dict[str, Table]:
    errors = [f"{name!r} {error}" for name in tables if (error := sql_name_error(name))]
    if len({name.lower() for name in tables}) < len(tables):
        errors.append("two names differ only in letter case")
    if errors:
        raise ValueError("; ".join(errors))
    return tables


class ControlFiles(Settings):
    """Loads: the partner uploads data files, then a control file that names them and a table."""

    directory: Text
    """The folder in which the `.ctl` files arrive. It may lie inside `paths`."""
    api_key: Credential
    """What `userAPIKey` in a control file must equal. It is in no log, report or saved state."""
    delete_after_days: Annotated[float, Between(0, 36500)] | None = None
    """Deletes data and control files this long after they were loaded; by default never. Files that
    failed, or that no control file named, stay."""
    tables: Annotated[dict[str, Table], Field(min_length=1), AfterValidator(_valid_names)]
    """The tables that `targetTableName` in a control file may name. Each table's name must follow
    the rules of `columnNames: sql`."""
