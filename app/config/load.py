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

_WORDING = {
    "missing": "is required",
    "model_type": "must be a map of settings",
    "model_attributes_type": "must be a map of settings",
    "string_type": "must be text; put it in quotes",
    "union_tag_not_found": "needs a type",
    "union_tag_invalid": "type must be one of {expected_tags}",
    "too_short": "needs at least {min_length} entry",
}
_MISREAD_VALUE = re.compile("cannot start|alias|anchor|tag|escape|indicator")
"""PyYAML's complaints about a value's first character or backslash, which quote the value."""


def load(path: Path) -> Config:
    return parse(_read(path))


def parse(document: Any) -> Config:
    if not isinstance(document, dict):
        raise ConfigError("the configuration must be a map with a list of destinations")
    loading = LoadContext(Path(str(document.get("secretsDir", DEFAULT_SECRETS_DIR))))
    try:
        return Config.model_validate(document, context=loading)
    except ValidationError as error:
        faults = [_describe(fault, document, loading) for fault in error.errors()]
        raise ConfigError(*"\n".join(faults).splitlines()) from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would let the last one win."""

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
        """YAML would read the code 0123 as 83, 2027_01 as 202701, and the time 12:30 as 750."""
        number = self.construct_yaml_int(node)
        return number if str(number) == node.value else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_plain_int)


def _read(path: Path) -> Any:
    # No message quotes the file, which may hold a pasted secret.
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            return json.loads(content, object_pairs_hook=lambda pairs: _each_once(pairs, path))
        return yaml.load(content, _Loader)  # noqa: S506 - a SafeLoader
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {_yaml_fault(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"{path}: is not YAML or JSON in UTF-8") from None


def _each_once(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ConfigError(*(f"{path}: {key} is set twice" for key in repeated))
    return dict(pairs)


def _yaml_fault(problem: str) -> str:
    if "'\\t' that cannot start" in problem:
        return "has a tab; indent with spaces"
    if _MISREAD_VALUE.search(problem) and not problem.endswith("is set twice"):
        return (
            "a backslash, or a sign such as *, ! or % at the start of a value, means something "
            "in YAML; put the value in quotes ('...'), or correct the alias"
        )
    return problem


def _describe(fault: ErrorDetails, document: Any, loading: LoadContext) -> str:
    if fault["type"] == "extra_forbidden":
        message = f"unknown setting; {loading.hints.get(str(fault['loc'][-1]), 'remove it')}"
    elif fault["type"] in _WORDING:
        message = _WORDING[fault["type"]].format_map(fault.get("ctx", {}))
    else:
        message = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    place = _place(fault["loc"], document)
    return f"{place}: {message}" if place else message


def _place(location: tuple[int | str, ...], node: Any) -> str:
    """Spells a location as `destinations[0].port`, without the `type` that pydantic puts in."""
    place = ""
    for step in location:
        if isinstance(node, list) and isinstance(step, int):
            place, node = f"{place}[{step}]", node[step]
        elif not isinstance(node, dict):
            break
        elif step in node or step != node.get("type"):
            first, *rest = str(step).split("_")
            name = step if step in node else first + "".join(map(str.title, rest))
            place, node = f"{place}.{name}", node.get(step)
    return place.removeprefix(".")
