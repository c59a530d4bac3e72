"""The examples in the manual, with our servers in place of theirs."""

import json

import pytest
import yaml

from tests.integration.sources.rig import ONLY_OPENSSH
from tests.support.manual import example
from tests.support.service import run_cli

pytestmark = pytest.mark.slow


@ONLY_OPENSSH
@pytest.mark.parametrize(
    ("section", "data", "record"),
    [
        ("A first source", "outbox/2027/a.csv", {"id": "1", "city": "Graz"}),
        ("Loads", "upload/stores_1.csv", {"id": 1, "city": "Graz"}),
    ],
)
def test_the_example_delivers(openssh, rig, section, data, record):
    control_file = example("sources.md", "ini")
    files = {data: "id,city\n1,Graz\n", "upload/ctlfile/stores_1.ctl": control_file}
    for name, content in files.items():
        (openssh.home / name).parent.mkdir(parents=True, exist_ok=True)
        (openssh.home / name).write_text(content)
    config = yaml.safe_load(example("sources.md", "yaml", section))
    [source], [destination] = config["sources"], config["destinations"]
    source |= openssh.settings(directory=None, minimumAgeSecs=0)
    destination["url"] = rig.receiver.url
    (rig.scratch / "sftpost.yaml").write_text(json.dumps(config))
    words = ("pull", source["id"], "--config", "sftpost.yaml")
    result = run_cli(*words, env={"ACME_API_KEY": "the-key-that-you-issued"}, cwd=rig.scratch)
    assert (result.returncode, rig.records) == (0, [record]), result.stderr
