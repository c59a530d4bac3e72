"""The examples in the manual, with our servers in place of theirs."""

import json
import re

import pytest
import yaml

from tests.support.programs import CHECKOUT
from tests.support.service import run_cli


@pytest.mark.parametrize(
    ("page", "data", "record"),
    [
        ("sources", "outbox/2027/a.csv", {"id": "1", "city": "Graz"}),
        ("loads", "upload/stores_1.csv", {"id": 1, "city": "Graz"}),
    ],
)
def test_the_example_delivers(openssh, rig, page, data, record):
    text = (CHECKOUT / f"docs/{page}.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))
    files = {data: "id,city\n1,Graz\n", "upload/ctlfile/stores_1.ctl": blocks.get("ini", "")}
    for name, content in files.items():
        (openssh.home / name).parent.mkdir(parents=True, exist_ok=True)
        (openssh.home / name).write_text(content)
    config = yaml.safe_load(blocks["yaml"])
    [source], [destination] = config["sources"], config["destinations"]
    source |= openssh.settings(directory=None, minimumAgeSecs=0)
    destination["url"] = rig.receiver.url
    (rig.scratch / "sftpost.yaml").write_text(json.dumps(config))
    words = ("pull", source["id"], "--config", "sftpost.yaml")
    result = run_cli(*words, env={"ACME_API_KEY": "the-key-that-you-issued"}, cwd=rig.scratch)
    assert (result.returncode, rig.records) == (0, [record]), result.stderr
