"""Reads a configuration file, and turns everything wrong with it into one list."""

import json
import re
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..errors import ConfigError
from .root import Config
from .types import DEFAULT_SECRETS_DIR, LoadContext

_MESSAGES = {
    "missing": "is required",
    "model_type": "must be a map of settings",
    "model_attributes_type": "must be a map of settings",
    "string_type": "must be text; put it in quotes",
    "union_tag_not_found": "needs a type",
    "union_tag_invalid": "type must be one of {expected_tags}",
    "too_short": "needs at least {min_length} entry",
}
_MISREAD_VALUE = re.compile("cannot start|alias|anchor|tag|escape|indicator")
"""PyYAML's errors about a value's first character or backslash. They would quote a secret."""


def load(path: Path) -> Config:
    return parse(_read(path))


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
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node

    def construct_plain_int(self, node: yaml.ScalarNode) -> int | str:
        """Keeps 0123, 2027_01 and 12:30 as text. YAML would read 83, 202701 and 750."""
        number = self.construct_yaml_int(node)
        return number if str(number) == node.value else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_plain_int)


def _read(path: Path) -> Any:
    # No message quotes the file, which may hold a pasted secret.
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            return json.loads(content, object_pairs_hook=lambda pairs: _unique_keys(pairs, path))
        return yaml.load(content, _Loader)  # noqa: S506 - a SafeLoader
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {_yaml_message(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"{path}: is not YAML or JSON in UTF-8") from None


def _unique_keys(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ConfigError(*(f"{path}: {key} is set twice" for key in repeated))
    return dict(pairs)


def _yaml_message(problem: str) -> str:
    if "'\\t' that cannot start" in problem:
        return "has a tab; indent with spaces"
    if _MISREAD_VALUE.search(problem) and not problem.endswith("is set twice"):
        return (
            "a backslash, or a sign such as *, ! or % at the start of a value, means something "
            "in YAML; put the value in quotes ('...'), or correct the alias"
        )
    return problem


def _describe(details: ErrorDetails, document: Any, context: LoadContext) -> str:
    if details["type"] == "extra_forbidden":
        message = f"unknown setting; {context.hints.get(str(details['loc'][-1]), 'remove it')}"
    elif details["type"] in _MESSAGES:
        message = _MESSAGES[details["type"]].format_map(details.get("ctx", {}))
    else:
        message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    path = _setting_path(details["loc"], document)
    return f"{path}: {message}" if path else message


def _setting_path(location: tuple[int | str, ...], node: Any) -> str:
    """Spells a location as `destinations[0].port`, without the `type` that pydantic puts in."""
    path = ""
    for step in location:
        if isinstance(node, list) and isinstance(step, int):
            path, node = f"{path}[{step}]", node[step]
        elif not isinstance(node, dict):
            break
        elif step in node or step != node.get("type"):
            first, *rest = str(step).split("_")
            name = step if step in node else first + "".join(map(str.title, rest))
            path, node = f"{path}.{name}", node.get(step)
    return path.removeprefix(".")
