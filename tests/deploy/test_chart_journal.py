"""Where the chart keeps the journal, and when it allows a counter or a queue."""

import math
import re
from pathlib import PurePosixPath

import pytest
import yaml

from app.config.journal import JournalSettings
from app.config.root import Config
from app.units import MIB
from tests.deploy.chart import FULL, SOURCES, HelmError, Release, minimal

DATABASE = {"database": {"secret": "sftpost-database/url"}}
COUNTER = {"fileName": "orders_{seq:04}.ndjson"}


def with_sources(config=(), **changes):
    values = yaml.safe_load(FULL.read_text())
    values["config"].update(config)
    return values | changes


def journal_volume(release):
    folder = PurePosixPath(release.container()["workingDir"], Config.model_construct().state_dir)
    return release.mounts().get(str(folder))


def disk_for(max_bytes):
    return {"sizeLimit": f"{math.ceil(1.25 * max_bytes / MIB) + 64}Mi"}


def test_without_a_database_each_replica_gets_a_disk_that_holds_its_journal():
    default, larger = (Release(minimal(config=c)) for c in ({}, {"journal": {"maxBytes": "5 GB"}}))
    assert journal_volume(default)["emptyDir"] == disk_for(JournalSettings().max_bytes)
    assert journal_volume(larger)["emptyDir"] == disk_for(5e9)
    assert not default.config().keys() & {"stateDir", "journal"}


def test_the_journal_shrinks_to_fit_a_small_disk():
    small = {"resources": {"limits": {"ephemeral-storage": "500Mi"}}}
    small["sources"] = {"persistence": {"size": "1Gi"}}
    release = Release(with_sources({"journal": {"keyHours": 2}}, **small))
    assert release.config()["journal"] == {"keyHours": 2, "maxBytes": "125 MiB"}
    assert journal_volume(release)["emptyDir"] == disk_for(125 * MIB)
    assert release.config(SOURCES)["journal"] == {"keyHours": 2, "maxBytes": "256 MiB"}
    with pytest.raises(HelmError, match=r"needs 12864Mi of disk.* sources\.persistence\.size"):
        Release(with_sources({"journal": {"maxBytes": "10 GiB"}}))


def test_all_pods_take_the_database_from_its_secret_and_may_then_count():
    values = with_sources(DATABASE | {"journal": {"maxBytes": "100 GiB"}})
    values["config"]["destinations"][0] |= COUNTER
    release = Release(values)
    for name in ("sftpost", SOURCES):
        config = release.config(name)
        volume = release.mounts(name)[f"{config['secretsDir']}/sftpost-database"]
        assert volume["secret"]["secretName"] == "sftpost-database"
        assert config["database"] == DATABASE["database"]
    assert journal_volume(release) is None


@pytest.mark.parametrize(
    ("destination", "values"),
    [
        (COUNTER, {}),
        ({"prefix": "{{{daySeq}}}/"}, {"replicaCount": 1}),
        ({"entryName": "{seq}"}, {"replicaCount": 0, "autoscaling": {"enabled": True}}),
        ({"preamble": "H{daySeq:>5}"}, {}),
        ({"trailer": "T{seq}"}, {}),
        ({"controlFile": {"lines": [{"number": "{seq}"}]}}, {}),
    ],
)
def test_a_counter_without_a_database_does_not_render(destination, values):
    place = re.escape(f"config.destinations[0].{next(iter(destination))}: ")
    with pytest.raises(HelmError, match=place + r"\{\w*eq\S*\} needs config\.database"):
        Release(minimal(destination, **values))


def test_text_that_only_looks_like_a_counter_renders():
    text = {"prefix": "{{seq}}/{sequence}/", "directory": "/{seq}"}
    assert text.items() <= Release(minimal(text)).config()["destinations"][0].items()


def test_the_sources_pod_may_count_on_its_volume_if_there_are_no_replicas():
    values = with_sources(replicaCount=0, autoscaling={"enabled": False})
    values["config"]["destinations"][1] |= COUNTER
    assert COUNTER.items() <= Release(values).config(SOURCES)["destinations"][0].items()


@pytest.mark.parametrize("queue", [{}, {"schedule": "0 2 * * *"}])
def test_a_queue_needs_the_database_and_gets_a_spool(queue):
    with pytest.raises(HelmError, match=r"destinations\[0\]\.queue: needs config\.database"):
        Release(minimal({"queue": queue}))
    release = Release(minimal({"queue": queue}, config=DATABASE))
    config = release.config()
    assert (config["destinations"][0]["queue"], config["spoolBytes"]) == (queue, "12 GiB")
    assert "emptyDir" in release.mounts()[config["spoolDir"]]
