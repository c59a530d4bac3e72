"""The top level of the configuration file."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import field_validator, model_validator

from ..units import GIB, KIB, MIB
from .credentials import Credential
from .http_destination import AnyDestination
from .source import AnySource, FolderPrefix
from .types import DEFAULT_SECRETS_DIR, Id, Settings, Size, Text, between


class Token(Settings):
    name: Text
    """Names the caller in logs."""
    token: Credential
    """The bearer token."""
    destinations: list[Id] | None = None
    """The destinations that it may use. With neither list, it may use everything."""
    sources: list[Id] | None = None
    """The sources that it may see and run."""
    prefix: FolderPrefix = ""
    """Goes before every prefix that its batches use; ends in /."""

    def may_use_destination(self, name: str) -> bool:
        return self._unlimited or name in (self.destinations or ())

    def may_use_source(self, name: str) -> bool:
        return self._unlimited or name in (self.sources or ())

    @property
    def _unlimited(self) -> bool:
        return self.destinations is None and self.sources is None

    @field_validator("destinations", "sources")
    @classmethod
    def _not_left_blank(cls, names: list[str] | None) -> list[str]:
        """Taking the last entry off a YAML list must not give the token everything."""
        if names is None:
            raise ValueError("is blank; list names, write [] for none, or remove the setting")
        return names


class Config(Settings):
    destinations: list[AnyDestination]
    """Where records go."""
    sources: list[AnySource] = []
    """Servers whose files are read and fed to destinations."""
    tokens: list[Token] = []
    """Who may call. With none, the service listens on loopback only."""
    auth: Literal["none"] | None = None
    """`none` lets the service listen beyond loopback without tokens."""
    secrets_dir: Path = DEFAULT_SECRETS_DIR
    """Where {secret: NAME} credentials are."""
    state_dir: Path = Path("state")
    """Where sources keep their positions and history."""
    max_body_bytes: Annotated[Size, between(KIB, GIB, size=True)] = 64 * MIB
    """The largest request body, before and after decompression."""
    shutdown_secs: Annotated[float, between(0, 3600)] = 25
    """How long held batches have to land after SIGTERM."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        ids = [destination.id for destination in self.destinations]
        faults = [] if ids else ["destinations: must list at least one destination"]
        faults += _repeated("destinations", "id", ids)
        faults += _repeated("tokens", "name", [token.name for token in self.tokens])
        faults += _shared_secrets(self.tokens)
        sources = [source.id for source in self.sources]
        faults += _repeated("sources", "id", sources)
        for index, source in enumerate(self.sources):
            faults += _unknown(f"sources[{index}].destination", source.destinations, ids)
            faults += _cut_up(f"sources[{index}].destination", source, self.destinations)
            faults += _resent(f"sources[{index}].destination", source, self.destinations)
        for index, token in enumerate(self.tokens):
            faults += _unknown(f"tokens[{index}].sources", token.sources or [], sources)
            faults += _unknown(f"tokens[{index}].destinations", token.destinations or [], ids)
        if self.tokens and self.auth:
            faults.append("auth: cannot be none when there are tokens")
        if faults:
            raise ValueError("\n".join(faults))
        return self


def _repeated(section: str, key: str, names: list[str]) -> list[str]:
    return [
        f"{section}[{index}].{key}: {name} is used twice"
        for index, name in enumerate(names)
        if name in names[:index]
    ]


def _shared_secrets(tokens: list[Token]) -> list[str]:
    """The second caller would pass for the first, and write under its prefix."""
    secrets = [token.token.read_bytes().strip() for token in tokens]
    return [
        f"tokens[{index}].token: holds the same secret as tokens[{first}]; each needs its own"
        for index, first in enumerate(map(secrets.index, secrets))
        if first != index
    ]


def _cut_up(place: str, source: AnySource, destinations: list[AnyDestination]) -> list[str]:
    """Whoever sets filePerBatch expects a file for a file, and only a blob is one batch."""
    if source.format == "blob" and not source.escaped:
        return []
    return [
        f"{place}: {other.id} has filePerBatch, which would cut each file into many of about "
        "1 MiB; use a destination without it"
        for other in destinations
        if other.id in source.destinations and other.type == "sftp" and other.file_per_batch
    ]


def _resent(place: str, source: AnySource, destinations: list[AnyDestination]) -> list[str]:
    return [
        f"{place}: {other.id} has ifUnconfirmed: fail, but mode tail sends unconfirmed records "
        "again as soon as their file grows; use a destination without it"
        for other in destinations
        if source.mode == "tail" and other.id in source.destinations
        if other.type == "sftp" and other.if_unconfirmed == "fail"
    ]


def _unknown(place: str, names: list[str], known: list[str]) -> list[str]:
    return [
        f"{place}: {name} is not one of {', '.join(known)}" for name in names if name not in known
    ]
