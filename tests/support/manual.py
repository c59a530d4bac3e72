"""The examples in docs/, so that tests run exactly what readers copy."""

import re

from tests.support.programs import CHECKOUT


def page(name):
    return (CHECKOUT / "docs" / name).read_text()


def example(name, language):
    """A page's first code block in that language."""
    return re.search(f"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)[1]
