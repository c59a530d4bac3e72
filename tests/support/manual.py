"""The examples in docs/, so that tests run exactly what readers copy."""

import re

import yaml

from tests.support.programs import CHECKOUT

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def page(name):
    return (CHECKOUT / "docs" / name).read_text(encoding="utf-8")


def examples(name, language, section=None):
    """A page's code blocks in that language: all of them, or those under one `##` heading."""
    text = page(name)
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [code for label, code in CODE_BLOCK.findall(text) if label == language]


def example(name, language, section=None):
    return examples(name, language, section)[0]


def recipes():
    """The configuration and the command of each recipe, by its destination's id."""
    pairs = zip(examples("recipes.md", "yaml"), examples("recipes.md", "sh"), strict=True)
    return {yaml.safe_load(pair[0])["destinations"][0]["id"]: pair for pair in pairs}
