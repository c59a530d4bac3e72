"""The top level of the configuration file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import field_validator, model_validator

from ..units import GIB, KIB, MIB
from .credentials import Credential
from .destination import AnyDestination, SftpDestination
from .source import AnySource, FolderPrefix
from .types import DEFAULT_SECRETS_DIR, Between, Id, Settings, Size, Text


class Token(Settings):
    """A bearer token, and what its holder may use."""

    name: Text
    """The client's name in logs. Each token has its own set of idempotency keys."""
    token: Credential
    """What the client sends as `Authorization: Bearer`. No two tokens may hold the same secret."""
    destinations: list[Id] | None = None
    """The ids of the destinations that it may use. With neither this list nor `sources`, it may use
    everything; with either, only what is listed."""
    sources: list[Id] | None = None
    """The ids of the sources that it may see and run."""
    prefix: FolderPrefix = ""
    """A folder, ending in `/`, put before the path of all its files. It keeps clients apart."""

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
        """Refuses null, which is what a YAML list becomes when its last entry is removed."""
        if names is None:
            raise ValueError("is blank; list names, write [] for none, or remove the setting")
        return names


class Config(Settings):
    """The whole configuration file."""

    destinations: list[AnyDestination]
    """Where records are delivered. At least one is needed."""
    sources: list[AnySource] = []
    """Servers whose files are read, and whose records are delivered to a destination."""
    tokens: list[Token] = []
    """Who may call the API. Without tokens, the service listens on loopback only."""
    auth: Literal["none"] | None = None
    """`none` lets `serve --host` name an address other than loopback without any tokens."""
    secrets_dir: Path = DEFAULT_SECRETS_DIR
    """The folder in which `{secret: NAME}` credentials are looked up."""
    state_dir: Path = Path("state")
    """The folder where sources save their progress and history. Not touched without sources."""
    max_body_bytes: Annotated[Size, Between(KIB, GIB, size=True)] = 64 * MIB
    """The largest request body, both before and after decompression."""
    shutdown_secs: Annotated[float, Between(0, 3600)] = 25
    """How long batches that were already received have to land after SIGTERM."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        ids = [destination.id for destination in self.destinations]
        sources = [source.id for source in self.sources]
        errors = [] if ids else ["destinations: must list at least one destination"]
        errors += _repeated("destinations", "id", ids)
        errors += _repeated("tokens", "name", [token.name for token in self.tokens])
        errors += _shared_secrets(self.tokens)
        errors += _repeated("sources", "id", sources)
        for index, source in enumerate(self.sources):
            path = f"sources[{index}].destination"
            errors += _unknown(path, source.destinations, ids)
            errors += [
                f"{path}: {destination.id} has {conflict}; use a destination without it"
                for destination in self.destinations
                if destination.id in source.destinations and destination.type == "sftp"
                for conflict in _conflicts(source, destination)
            ]
        for index, token in enumerate(self.tokens):
            errors += _unknown(f"tokens[{index}].sources", token.sources or [], sources)
            errors += _unknown(f"tokens[{index}].destinations", token.destinations or [], ids)
        if self.tokens and self.auth:
            errors.append("auth: cannot be none when there are tokens")
        if errors:
            raise ValueError("\n".join(errors))
        return self


def _conflicts(source: AnySource, destination: SftpDestination) -> Iterator[str]:
    """The destination's settings that rule the source out."""
    if destination.file_per_batch and (source.format != "blob" or source.escaped):
        yield "filePerBatch, which would cut each file into many of about 1 MiB"
    if destination.if_unconfirmed == "fail" and source.mode == "tail":
        reason = "mode tail sends unconfirmed records again as soon as their file grows"
        yield f"ifUnconfirmed: fail, but {reason}"


def _repeated(section: str, key: str, names: list[str]) -> list[str]:
    return [
        f"{section}[{index}].{key}: {name} is used twice"
        for index, name in enumerate(names)
        if name in names[:index]
    ]


def _shared_secrets(tokens: list[Token]) -> list[str]:
    """Two tokens with one secret would both be taken for the first, and get its prefix."""
    secrets = [token.token.read_bytes().strip() for token in tokens]
    return [
        f"tokens[{index}].token: holds the same secret as tokens[{first}]; each needs its own"
        for index, first in enumerate(map(secrets.index, secrets))
        if first != index
    ]


def _unknown(path: str, names: list[str], known: list[str]) -> list[str]:
    return [
        f"{path}: {name} is not one of {', '.join(known)}" for name in names if name not in known
    ]
