"""The settings of a destination."""

import re
from typing import Annotated, Literal

from pydantic import ValidationInfo, field_validator

from .. import paths
from ..units import MIB, TIB
from .control_file import ControlFile
from .output import OutputSettings
from .ssh import SshSettings
from .types import Id, Size, Text, between

DEFAULT_HOLD_SECS = 3.0
_LONGEST_NAME = paths.ID_LENGTH + 33 + 32
"""With the longest `extension`, and a control file's after it."""


class PoolSettings(OutputSettings):
    """When files are finished, and what they may cost until they have landed."""

    id: Id
    """The destination's name in URLs, logs and metrics."""
    prefix: str = "%Y/%m/%d/%H/"
    """What paths start with, for records that bring no prefix. %Y %m %d %H %M are UTC."""
    buffer_bytes: Annotated[Size, between(4 * MIB, 32 * TIB, size=True)] = 256 * MIB
    """Memory for records that have not landed, counted before compression."""
    file_interval_secs: Annotated[int, between(5, 3600)] = 60
    """The longest that any record waits in an open file."""
    hold_secs: Annotated[float, between(0, 3600)] | None = None
    """The longest that an HTTP batch waits for company: fileIntervalSecs if set, else 3."""
    file_per_batch: bool = False
    """Makes each batch exactly one file, at once, which X-File-Name may name."""
    parallel_files: Annotated[int, between(1, 64)] = 8
    """How many files upload at once."""
    stall_after_secs: Annotated[int, between(15, 120)] = 30
    """How long a call to the server, or a wait for buffer room, may take."""
    retry_for_secs: Annotated[float, between(0, 3600)] = 30
    """How long a file is tried again after its first failure."""

    @property
    def hold(self) -> float:
        if self.hold_secs is not None:
            return self.hold_secs
        if "file_interval_secs" in self.model_fields_set:
            return self.file_interval_secs
        return DEFAULT_HOLD_SECS

    @field_validator("prefix")
    @classmethod
    def _usable_prefix(cls, prefix: str) -> str:
        if re.search(r"%(?![YmdHM])", prefix):
            raise ValueError("may hold no % but %Y, %m, %d, %H and %M")
        if fault := paths.prefix_problem(paths.fill_in_time(prefix), _LONGEST_NAME):
            raise ValueError(fault)
        return prefix


class SftpDestination(PoolSettings, SshSettings):
    type: Literal["sftp"]
    """Selects SFTP."""
    directory: str = ""
    """The folder to write into, absolute or under the user's home. It must exist."""
    in_flight: Annotated[int, between(1, 64)] = 4
    """How many 1 MiB parts of one file upload at once."""
    rename: bool = True
    """False writes straight to the final name, for servers that cannot rename."""
    if_unconfirmed: Literal["resend", "assumeLanded", "fail"] = "resend"
    """What to do when a rename got no answer, and nothing on the server shows that it worked."""
    temp_directory: Text | None = None
    """A folder for temporary files, absolute or under directory; by default each file's own."""
    control_file: ControlFile | None = None
    """A trigger file, landed after each data file and before the answer."""
    orphans: Literal["remove", "report", "ignore"] = "remove"
    """What the sweep does with temporary files that a crash left behind."""
    orphan_after_secs: Annotated[int, between(300, 30 * 86400)] = 7200
    """The age at which a temporary file counts as left behind."""

    @property
    def orphan_age(self) -> float:
        """Always far above the longest retry, so that no replica's live upload is taken."""
        return max(self.orphan_after_secs, 4 * (self.retry_for_secs + self.stall_after_secs))

    @field_validator("if_unconfirmed")
    @classmethod
    def _has_a_rename_to_confirm(cls, choice: str, info: ValidationInfo) -> str:
        if choice != "resend" and info.data.get("rename") is False:
            raise ValueError("cannot be used with rename: false, where a retry always resends")
        return choice

    @field_validator("temp_directory")
    @classmethod
    def _needs_rename(cls, folder: str | None, info: ValidationInfo) -> str | None:
        if folder is not None and info.data.get("rename") is False:
            raise ValueError("cannot be used with rename: false")
        if folder and folder.partition("/")[0] == "~":
            raise ValueError("cannot start with ~; give it absolute, or relative to directory")
        return folder
