"""The settings of arrivals, and the paths that they keep from being read."""

import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from app.config.root import parse
from app.errors import ConfigError
from app.sources.exclusions import Exclusions, MoveFolder, folder_at, marker_path

LOADS = {"directory": "ctl", "apiKey": {"file": __file__}, "tables": {"stores": {}}}


def source_with(**settings):
    source = {"id": "in", "type": "ftp", "host": "ftp.example.com", "username": "anonymous"}
    source |= {"paths": ["out"], "format": "csv", "destination": "out", **settings}
    destination = {"id": "out", "type": "http", "url": "https://example.com"}
    return parse({"destinations": [destination], "sources": [source]}).sources[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"marker": {"name": None}}, "needs quotes"),
        ({"marker": "{name}"}, "tells a marker from a data file"),
        ({"marker": ".done"}, 'write "{name}.done"'),
        ({"marker": "*.done"}, "not a glob"),
        ({"marker": "ok/{name}.done"}, "holds no /"),
        ({"marker": "{name}.%Y"}, "either {name} or {stem}"),
        ({"marker": "{name}.done", "mode": "tail"}, "drop marker"),
        ({"marker": "{name}.done", "controlFiles": LOADS}, "drop marker"),
        ({"onFailure": "delete"}, "must be keep or {moveTo: FOLDER}"),
        ({"onFailure": {"moveTo": "bad"}, "mode": "tail"}, "drop onFailure"),
        ({"onFailure": {"moveTo": "~/bad"}}, "starts with ~"),
        ({"afterRead": {"moveTo": "done/{name}"}}, "but not {name}"),
        ({"schedule": "@daily", "pollIntervalSecs": 5}, "drop one of them"),
        ({"schedule": "@daily", "mode": "once"}, "drop mode or schedule"),
        ({"expect": "6:00"}, "minute, hour, day"),
        ({"expect": None}, "write a cron expression"),
        ({"timezone": "Berlin"}, "Europe/Berlin"),
    ],
)
def test_a_wrong_setting_is_explained(settings, message):
    with pytest.raises(ConfigError) as error:
        source_with(**settings)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("glob", "excluded", "kept"),
    [
        ("*.bak", "/srv/out/sub/a.bak", "/srv/x.bak/a.csv"),
        ("old", "out/2026/old", "out/older"),
        ("old/*.csv", "out/old/a.csv", "out/old/sub/a.csv"),
        ("out/**/a.csv", "out/x/y/a.csv", "in/x/a.csv"),
        ("/srv/old/**", "/srv/old", "/home/srv/old"),
        ("report [1].csv", "out/report [1].csv", "out/report.csv"),
    ],
)
def test_exclude(glob, excluded, kept):
    exclusions = Exclusions.of(source_with(exclude=[glob]))
    assert (exclusions.excludes(excluded), exclusions.excludes(kept)) == (True, False)


@pytest.mark.parametrize(
    ("marker", "name"),
    [("{name}.done", "{a}%d.csv.done"), ("ok.{stem}", "ok.{a}%d"), ("_SUCCESS", "_SUCCESS")],
)
def test_a_marker_is_told_from_its_file(marker, name):
    exclusions = Exclusions.of(source_with(marker=marker))
    assert marker_path(exclusions.marker, "out/{a}%d.csv") == f"out/{name}"
    assert (exclusions.is_marker(name), exclusions.is_marker("{a}%d.csv")) == (True, False)


@pytest.mark.parametrize("zone", ["UTC", "America/St_Johns"])
def test_the_folder_of_every_time_code_is_recognised_at_any_time(zone):
    seeded, zone = random.Random(0), ZoneInfo(zone)
    codes = [f"%{code}" for code in "aAbBcCdDefFgGhHIjklmMpPrRsSTuUVwWxXyYzZ"]
    for code in [*codes, "%-d", "%-j", "%_m", "%^b", "%Y/w(%V)/done"]:
        move_to = f"/100%%/50%/x{code}"
        folder = MoveFolder(move_to, zone)
        assert (folder.root, folder.root_of("/100%/50%/xnew")) == ("/100%/50%", None)
        for _ in range(30):
            time = datetime.fromtimestamp(seeded.uniform(1.6e9, 4.1e9), zone)
            assert folder.root_of(folder_at(move_to, time)) == folder.root, (code, time)


@pytest.mark.parametrize(
    ("codes", "name"), [("%Y", "4711"), ("%Y%m%d", "20270199"), ("%m", "13"), ("%Y/%m", "2027/42")]
)
def test_a_number_that_is_no_date_is_a_folder_of_the_partner(codes, name):
    assert MoveFolder(f"out/{codes}", ZoneInfo("UTC")).root_of(f"out/{name}") is None
