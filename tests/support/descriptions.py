"""Makes each setting's docstring its description, for the generated files.

pydantic's `use_attribute_docstrings` would do it at import, which adds 0.1 s to every command.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise

from app.config.types import Settings


@cache
def describe_settings():
    """Call it after all of app/config has been imported."""
    groups = dict.fromkeys(_subclasses(Settings))
    for group in groups:
        for base in reversed(group.__mro__):
            for name, text in _docstrings(base).items() if base in groups else ():
                if name in group.model_fields:
                    group.model_fields[name].description = text
    # A model copies the schemas of those that it contains, so discard all before building any.
    for group in groups:
        del group.__pydantic_core_schema__
        group.__pydantic_complete__ = False
    for group in groups:
        group.model_rebuild()


def _subclasses(cls):
    for subclass in cls.__subclasses__():
        if subclass.__module__.startswith("app."):
            yield subclass
            yield from _subclasses(subclass)


@cache
def _docstrings(cls):
    [definition] = ast.parse(inspect.getsource(cls)).body
    return {
        field.target.id: inspect.cleandoc(after.value.value)
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
