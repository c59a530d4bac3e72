"""The settings of sftpost's own SFTP server, and of a source that is an account on it."""

import ipaddress
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, PrivateAttr, model_validator

from .. import paths
from ..units import GIB, KIB, TIB
from .credentials import Credential
from .source_settings import SourceSettings
from .types import Between, MadeOf, Port, Settings, Size, Text

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class ServerSettings(Settings):
    """sftpost's own SFTP server. It runs only if a source has `type: hosted`."""

    host: Text = "127.0.0.1"
    """The address to listen on. `0.0.0.0` lets other machines connect."""
    port: Port = 2222
    """The port to listen on."""
    private_key: Credential | None = None
    """The host key: ed25519, ECDSA or RSA, without a passphrase. By default an ed25519 key is made
    once and kept in `stateDir`. `sftpost check` and the log show its fingerprint."""


def _home(path: str) -> str:
    folder = path.strip("/")
    if not path.startswith("/"):
        raise ValueError("must start with /")
    if problem := folder and paths.prefix_problem(f"{folder}/", 0):
        raise ValueError(problem)
    if any(sign in folder for sign in "*?["):
        raise ValueError("cannot hold *, ? or [")
    return f"/{folder}"


def _network(given: Any) -> Network:
    try:
        network = ipaddress.ip_network(given if isinstance(given, str) else "")
    except ValueError:
        raise ValueError("must be an address, or a range such as 192.0.2.0/24") from None
    # The server takes a client at ::ffff:192.0.2.1 to be at 192.0.2.1.
    mapped = getattr(network.network_address, "ipv4_mapped", None)
    return network if mapped is None else ipaddress.IPv4Network((mapped, network.prefixlen - 96))


Home = Annotated[str, AfterValidator(_home)]
Username = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}$"),
    MadeOf("up to 128 letters, digits and _.@-, starting with a letter, digit or _"),
]


class HostedSource(SourceSettings):
    """An account on sftpost's own SFTP server, to which a partner uploads."""

    type: Literal["hosted"]
    """Selects [the hosted server](hosting.md)."""
    username: Username
    """The name that the partner authenticates with. No two sources may share one."""
    password: Credential | None = None
    """The account's password. Set `password`, `authorizedKeys` or both; either one is accepted."""
    authorized_keys: list[Text] = []
    """The partner's public keys, each a line such as `ssh-ed25519 AAAA...` from a `.pub` file."""
    home: Home = "/"
    """The path under which the account sees its folder, such as `/upload/acme`."""
    allow_from: (
        Annotated[
            list[Annotated[Network, PlainValidator(_network, json_schema_input_type=str)]],
            Field(min_length=1),
        ]
        | None
    ) = None
    """The addresses and ranges, such as `192.0.2.0/24`, that may authenticate; by default any."""
    quota_bytes: Annotated[Size, Between(KIB, 1024 * TIB, size=True)] = 10 * GIB
    """How much the account's files may take together. Past it, an upload fails."""
    keep_days: Annotated[float, Between(0.00001, 36500)] = 180
    """Removes each file this long after its upload, with a line in the history. A file that awaits
    its destination stays."""
    paths: Annotated[list[Text], Field(min_length=1)] = ["/"]
    """Globs, absolute or under `home`. By default, all of `home`."""
    poll_interval_secs: Annotated[float, Between(0.01, 86400)] = 15
    """The time between two listings while nothing is uploaded. An upload is read at once."""
    minimum_age_secs: Annotated[float, Between(0, 86400)] = 0
    """How long a finished upload waits before it is read. No wait is needed."""
    allow_empty: bool = True
    """Whether `pull`, or a run started through the API, succeeds when no file is waiting."""

    _folder: Path = PrivateAttr(Path())

    @property
    def folder(self) -> Path:
        """Where in `stateDir` the account's files are kept."""
        return self._folder

    @property
    def warns_if_empty(self) -> bool:
        """The source does not list what it has delivered, so it usually finds no file."""
        return not self.allow_empty

    @model_validator(mode="before")
    @classmethod
    def _all_of_home(cls, given: Any) -> Any:
        """With `home` as the path, a control file may name its files by their absolute paths."""
        if isinstance(given, dict) and isinstance(home := given.get("home"), str) and home:
            return {"paths": [home]} | given
        return given

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if not (self.password or self.authorized_keys):
            yield "set password, authorizedKeys or both"
        if self.mode == "tail":
            yield "mode tail cannot be hosted, as only finished uploads are read"
        if self.start_from == "now":
            yield "startFrom: now cannot be hosted, as it would skip uploads that were accepted"
        folders = [self.control_files.directory] if self.control_files else []
        for path in [*self.paths, *self.move_folders, *folders]:
            is_outside = path[0] == "/" and not f"{path}/".startswith(f"{self.home.rstrip('/')}/")
            if is_outside or ".." in path.split("/"):
                yield f"{path} must be under home ({self.home}), and hold no .."


def server_folder(state_dir: Path) -> Path:
    return state_dir / "hosted"


def place_accounts(sources: Sequence[SourceSettings], state_dir: Path) -> Iterator[str]:
    """Gives each hosted source its folder. Yields an error for each user name that is repeated."""
    usernames = set()
    for index, source in enumerate(sources):
        if isinstance(source, HostedSource):
            source._folder = server_folder(state_dir) / "accounts" / source.id
            if source.username in usernames:
                yield f"sources[{index}].username: {source.username} is used twice"
            usernames.add(source.username)
