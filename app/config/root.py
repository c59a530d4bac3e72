"""The top level of the configuration file, and loading it with every error in one list."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from ..errors import ConfigError
from ..templates import COUNTERS
from ..units import GIB, KIB, MIB
from .advice import MAP_EXAMPLES, for_wrong_choice
from .credentials import Credential
from .destination import AnyDestination, ServerDestination, SpoolBytes
from .hosted import ServerSettings, place_accounts
from .journal import JournalSettings
from .relay import relay_errors
from .source import AnySource, FolderPrefix
from .types import DEFAULT_SECRETS_DIR, Between, Id, LoadContext, Settings, Size, Text

_MESSAGES = {
    "missing": "is required",
    "model_type": "must be a map of settings",
    "model_attributes_type": "must be a map of settings",
    "string_type": "must be text; put it in quotes",
    "list_type": "must be a list; write [a], or [a, b]",
    "union_tag_not_found": "needs a type",
    "union_tag_invalid": "type must be one of {expected_tags}",
    "too_short": "needs at least {min_length} entry",
}
_AS_TYPED = ("value", "values", "pad")
"""Settings of a column that stay text. YAML would read `1.10` as 1.1, and `no` as false."""
_MISREAD_VALUE = re.compile("cannot start|alias|anchor|tag|escape|indicator")
"""PyYAML's errors about a value's first character or backslash. They would quote a secret."""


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
    admin: bool = False
    """It sees every token's [deliveries](journal.md#who-sees-what) to the destinations that it may
    use, may say whether an unconfirmed one arrived, and may [manage queues](queue.md#managing)."""
    viewer: bool = False
    """It sees what an admin sees, and can send and change nothing."""

    def may_use(self, resource: Literal["destination", "source"], name: str) -> bool:
        listed = self.destinations if resource == "destination" else self.sources
        return (self.destinations is None and self.sources is None) or name in (listed or ())

    @field_validator("destinations", "sources")
    def _not_left_blank(cls, names: list[str] | None) -> list[str]:
        """Refuses null, which is what a YAML list becomes when its last entry is removed."""
        if names is None:
            raise ValueError("is blank; list names, write [] for none, or remove the setting")
        return names

    @model_validator(mode="after")
    def _has_one_role(self) -> Self:
        if self.viewer and self.admin:
            raise ValueError("cannot be both admin and viewer, as a viewer changes nothing")
        if self.viewer and self.prefix:
            raise ValueError("a viewer sends nothing, and prefix does not limit what it sees")
        return self


class Config(Settings):
    """The whole configuration file."""

    destinations: list[AnyDestination]
    """Where records are delivered. At least one is needed."""
    sources: list[AnySource] = []
    """Servers whose files are read, and whose records are delivered to a destination."""
    server: ServerSettings = ServerSettings()
    """The [SFTP server](hosting.md) that partners upload to, for sources with `type: hosted`."""
    tokens: list[Token] = []
    """Who may call the API. Without tokens, the service listens on loopback only."""
    auth: Literal["none"] | None = None
    """`none` lets `serve --host` name an address other than loopback without any tokens."""
    secrets_dir: Path = DEFAULT_SECRETS_DIR
    """The folder in which `{secret: NAME}` credentials are looked up."""
    state_dir: Path = Path("state")
    """The folder for the [journal](journal.md), and for the progress and history of sources. If you
    do not set it and it cannot be written, the journal is kept in memory."""
    database: Credential | None = None
    """Holds a `postgresql://` URL. Replicas with the same database share one journal."""
    journal: JournalSettings = JournalSettings()
    """The limits of the [journal](journal.md), which records each delivery and idempotency key."""
    spool_dir: Path | None = None
    """Where a copy of each whole file, and of each file from a queue, is kept while it is uploaded.
    By default `spool` in `stateDir` if you set that, else the system's temporary folder."""
    spool_bytes: SpoolBytes = 128 * GIB
    """The most that those copies may take together. Past it, a file gets a 429."""
    max_body_bytes: Annotated[Size, Between(KIB, GIB, size=True)] = 64 * MIB
    """The largest request body, both before and after decompression."""
    shutdown_secs: Annotated[float, Between(0, 3600)] = 25
    """How long batches that were already received have to land after SIGTERM."""

    @property
    def has_state_dir(self) -> bool:
        return "state_dir" in self.model_fields_set

    @property
    def spool_folder(self) -> Path | None:
        """None for the system's temporary folder."""
        return self.spool_dir or (self.state_dir / "spool" if self.has_state_dir else None)

    def source(self, name: str) -> AnySource:
        known = {source.id: source for source in self.sources}
        if name not in known:
            listed = ", ".join(known) or "none"
            raise ConfigError(f"there is no source {name!r}; there are: {listed}")
        return known[name]

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        ids = [destination.id for destination in self.destinations]
        sources = [source.id for source in self.sources]
        errors = [] if ids else ["destinations: must list at least one destination"]
        errors += _repeated("destinations", "id", ids)
        errors += _repeated("tokens", "name", [token.name for token in self.tokens])
        errors += _shared_secrets(self.tokens)
        errors += _repeated("sources", "id", sources)
        errors += place_accounts(self.sources, self.state_dir)
        for index, source in enumerate(self.sources):
            path = f"sources[{index}].destination"
            errors += _unknown(path, source.destinations, ids)
            errors += [f"sources[{index}].{e}" for e in relay_errors(source, self.destinations)]
            errors += [
                f"{path}: {destination.id} has {conflict}; use a destination without it"
                for destination in self.destinations
                if destination.id in source.destinations and destination.type != "http"
                for conflict in _conflicts(source, destination)
            ]
        for index, token in enumerate(self.tokens):
            errors += _unknown(f"tokens[{index}].sources", token.sources or [], sources)
            errors += _unknown(f"tokens[{index}].destinations", token.destinations or [], ids)
        errors += [
            f"destinations[{index}]: {stored} must survive a restart, so set "
            "stateDir to a folder that does. For several replicas, set database instead"
            for index, destination in enumerate(self.destinations)
            for stored in _stored_by(destination)
            if not (self.database or self.has_state_dir)
        ]
        if self.tokens and self.auth:
            errors.append("auth: cannot be none when there are tokens")
        if errors:
            raise ValueError("\n".join(errors))
        return self


def _stored_by(destination: AnyDestination) -> Iterator[str]:
    if destination.queue:
        yield "the queue"
    if destination.type != "http":
        yield from (f"{{{counter}}}" for counter in COUNTERS if destination.uses(counter))


def _conflicts(source: AnySource, destination: ServerDestination) -> Iterator[str]:
    """The destination's settings that rule the source out."""
    tables = source.control_files.tables.values() if source.control_files else ()
    sent = [source, *(t for t in tables if (t.destination or source.destination) == destination.id)]
    if destination.writes_originals and any(rules.renames for rules in sent):
        yield "a format that writes records as they were read, without the columns' from and value"
    if destination.file_per_batch and (source.format != "blob" or source.escaped):
        yield "filePerBatch, which would cut each file into many of about 1 MiB"
    needs_type = destination.uses("recordType") or "recordType" in destination.prefix_template.names
    if needs_type and not source.control_files:
        yield "{recordType}, which only a source with controlFiles can give"
    if destination.if_unconfirmed == "fail" and source.mode == "tail" and not destination.queue:
        reason = "mode tail sends unconfirmed records again as soon as their file grows"
        yield f"ifUnconfirmed: fail, but {reason}"


def _repeated(section: str, key: str, names: list[str]) -> Iterator[str]:
    for index, name in enumerate(names):
        if name in names[:index]:
            yield f"{section}[{index}].{key}: {name} is used twice"


def _shared_secrets(tokens: list[Token]) -> Iterator[str]:
    """Two tokens with one secret would both be taken for the first, and get its prefix."""
    secrets = [token.token.read_bytes().strip() for token in tokens]
    for n, first in enumerate(map(secrets.index, secrets)):
        if first != n:
            yield f"tokens[{n}].token: holds the same secret as tokens[{first}]; each needs its own"


def _unknown(path: str, names: list[str], known: list[str]) -> list[str]:
    listed = ", ".join(known)
    return [f"{path}: {name} is not one of {listed}" for name in names if name not in known]


def load(path: Path) -> Config:
    """Raises `ConfigError`. No message quotes the file, which may hold a pasted secret."""
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            document = json.loads(content, object_pairs_hook=partial(_unique_keys, path))
        else:
            document = yaml.load(content, _Loader)  # noqa: S506 - a SafeLoader
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {_yaml_message(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"{path}: is not YAML or JSON in UTF-8") from None
    return parse(document)


def parse(document: Any) -> Config:
    if not isinstance(document, dict):
        raise ConfigError("the configuration must be a map with a list of destinations")
    context = LoadContext(Path(str(document.get("secretsDir", DEFAULT_SECRETS_DIR))))
    try:
        return Config.model_validate(document, context=context)
    except ValidationError as error:
        errors = [_describe(details, document, context) for details in error.errors()]
        raise ConfigError(*"\n".join(errors).splitlines()) from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[str] = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        node.value = [_null_setting(*pair) for pair in node.value]
        node.value = [(k, _as_text(v) if str(k.value) in _AS_TYPED else v) for k, v in node.value]
        return node

    def construct_plain_int(self, node: yaml.ScalarNode) -> int | str:
        """Keeps 0123, 2027_01 and 12:30 as text. YAML would read 83, 202701 and 750."""
        number = self.construct_yaml_int(node)
        return number if str(number) == node.value else str(node.value)


def _null_setting(key: yaml.Node, value: yaml.Node) -> tuple[yaml.Node, yaml.Node]:
    """Keeps `csv.null` and `nullValues` as typed. YAML would read `null` and `NULL` as no value."""
    if key.value == "nullValues":
        texts = value.value if isinstance(value, yaml.SequenceNode) else [value]
        for text in texts:
            text.tag = "tag:yaml.org,2002:str" if isinstance(text, yaml.ScalarNode) else text.tag
        return key, yaml.SequenceNode("tag:yaml.org,2002:seq", texts, value.start_mark)
    if key.value == "null" and isinstance(value, yaml.ScalarNode):
        key.tag = value.tag = "tag:yaml.org,2002:str"
    return key, value


def _as_text(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_as_text, node.value)), node.start_mark)
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, node.start_mark)
    return node


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_plain_int)


def _unique_keys(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ConfigError(*(f"{path}: {key} is set twice" for key in repeated))
    return dict(pairs)


def _yaml_message(problem: str) -> str:
    if "'\\t' that cannot start" in problem:
        return "has a tab; indent with spaces"
    if _MISREAD_VALUE.search(problem) and not problem.endswith("is set twice"):
        return (
            "a backslash, or a sign such as *, ! or % at the start of a value, means something "
            "in YAML; put the value in single quotes, or correct the alias"
        )
    if problem.startswith(("expected <block end>", "expected ',' or '}'")):
        return f"{problem}; check the indentation, and put a value that holds {{ or }} in quotes"
    return problem


def _describe(details: ErrorDetails, document: Any, context: LoadContext) -> str:
    about = details.get("ctx", {})
    if details["type"] == "extra_forbidden":
        message = f"unknown setting; {context.hints.get(str(details['loc'][-1]), 'remove it')}"
    elif details["type"] in _MESSAGES:
        message = _MESSAGES[details["type"]].format_map(about)
    else:
        message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if example := MAP_EXAMPLES.get(about.get("class_name", "")):
        message += f", such as {example}"
    if choices := about.get("expected") or about.get("expected_tags"):
        message += for_wrong_choice(about.get("tag", details["input"]), choices)
    path = _setting_path(details["loc"], document)
    return f"{path}: {message}" if path else message


def _setting_path(location: tuple[int | str, ...], node: Any) -> str:
    """Spells a location as `destinations[0].port`, without the `type` that pydantic puts in."""
    path, typed = "", None
    for step in location:
        if isinstance(node, list) and isinstance(step, int):
            path, node = f"{path}[{step}]", node[step]
        elif not isinstance(node, dict):
            break
        elif step == node.get("type") and node is not typed:
            typed = node  # only once, as the type `directory` has a setting of that name
        else:
            first, *rest = str(step).split("_")
            name = step if step in node else first + "".join(map(str.title, rest))
            path, node = f"{path}.{name}", node.get(step)
    return path.removeprefix(".")
