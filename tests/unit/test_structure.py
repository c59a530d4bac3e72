"""Rules that keep app/ readable: unique class names, docstrings and files of moderate length."""

import ast
from collections import defaultdict

import pytest

from tests.support.programs import CHECKOUT

MAX_LINES = 350


@pytest.fixture(scope="module")
def sources():
    """The text of each module in app/, by its path. An empty `__init__.py` is left out."""
    paths = sorted(CHECKOUT.glob("app/**/*.py"))
    assert paths
    return {str(path.relative_to(CHECKOUT)): text for path in paths if (text := path.read_text())}


@pytest.fixture(scope="module")
def modules(sources):
    return {path: ast.parse(text) for path, text in sources.items()}


@pytest.fixture(scope="module")
def classes(modules):
    return [
        (path, node)
        for path, module in modules.items()
        for node in module.body
        if isinstance(node, ast.ClassDef)
    ]


def test_no_two_classes_share_a_name(classes):
    paths = defaultdict(list)
    for path, node in classes:
        paths[node.name].append(path)
    shared = [f"{name} in {', '.join(found)}" for name, found in paths.items() if len(found) > 1]
    assert not shared, "\n".join(shared)


def test_each_public_class_has_a_docstring(classes):
    missing = [
        f"{node.name} in {path}"
        for path, node in classes
        if not node.name.startswith("_") and not ast.get_docstring(node)
    ]
    assert not missing, "\n".join(missing)


def test_each_module_has_a_docstring(modules):
    missing = [path for path, module in modules.items() if not ast.get_docstring(module)]
    assert not missing, "\n".join(missing)


def test_no_module_is_too_long(sources):
    lengths = {path: text.count("\n") for path, text in sources.items()}
    too_long = [f"{path}: {lines} lines" for path, lines in lengths.items() if lines > MAX_LINES]
    assert not too_long, "\n".join(too_long)
