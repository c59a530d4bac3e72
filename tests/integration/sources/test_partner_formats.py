"""Workbooks, fixed width and archives, from a server to a destination."""

import subprocess
from datetime import date

import pytest
import xlsxwriter
import yaml

from app.errors import ConfigError
from app.runtime import load_config
from tests.support.programs import require

LAYOUT = [{"name": "id", "width": 4}, {"name": "zip", "width": 5}, {"name": "day", "width": 10}]
ROWS = [{"id": 12, "zip": "08010", "day": "2027-01-04"}]


async def test_what_schema_prints_for_a_workbook_can_be_pasted(rig):
    with xlsxwriter.Workbook(rig.scratch / "a.xlsx", {"default_date_format": "d.m.yy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["id", "zip", "day"])
        sheet.write_row("A2", [12, "08010", date(2027, 1, 4)])
    rig.put("a.xlsx", (rig.scratch / "a.xlsx").read_bytes())
    columns = yaml.safe_load(rig.command("schema", "in", format="xlsx").stdout)["columns"]
    assert [column["type"] for column in columns] == ["int64", "string", "date"]
    await rig.pull(format="xlsx", columns=columns)
    assert rig.records == ROWS


async def test_schema_adds_types_to_the_widths(rig):
    rig.put("a.txt", "  12080102027-01-04\r\n")
    result = rig.command("schema", "in", format="fixed", columns=LAYOUT)
    await rig.pull(format="fixed", columns=yaml.safe_load(result.stdout)["columns"])
    assert rig.records == ROWS


async def test_a_load_reads_fixed_width_by_its_tables_columns(rig, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    columns = [LAYOUT[0] | {"type": "int64"}, *LAYOUT[1:]]
    rig.put("a.txt", "  12080102027-01-04\r\nT1\r\n")
    keys = "uploadFilename=a.txt\nuserAPIKey=secret\nrunTaskJob=j\ntargetTableName=shops\n"
    rig.put("ctl/a.ctl", keys)
    tables = {"shops": {"columns": columns}}
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": tables}
    await rig.pull(format="fixed", skipLastLines=1, controlFiles=loads)
    assert rig.records == ROWS
    with pytest.raises(ConfigError, match=r"tables\.shops: .* need format fixed"):
        await rig.pull(format="csv", controlFiles=loads)


@pytest.mark.slow
async def test_a_bad_member_is_named_and_another_members_setting_retries_the_archive(rig):
    (folder := rig.scratch / "made" / "März").mkdir(parents=True)
    (folder / "a.csv").write_text("id,n\n1,2\n")
    (folder / "b.csv").write_text("id,n\n3\n")
    (folder / "link.csv").symlink_to("a.csv")
    subprocess.run([require("tar", "tar"), "czf", "../x.tgz", "."], cwd=folder.parent, check=True)
    rig.put("x.tgz", (rig.scratch / "x.tgz").read_bytes())
    run = await rig.pull(format="csv")
    assert run.errors["x.tgz"].endswith("(in the archive's file 'März/b.csv')")
    assert rig.records == []
    await rig.pull(format="csv", members="a.*")
    assert rig.records == [{"id": "1", "n": "2"}]


def test_yaml_does_not_change_null_values(rig):
    text = yaml.safe_dump(rig.config(format="csv", nullValues="TEXTS"))
    for typed, texts in [
        (r"[NULL, null, \N, ~, -9.90, no]", r"NULL null \N ~ -9.90 no"),
        ("NULL",) * 2,
    ]:
        (path := rig.scratch / "config.yaml").write_text(text.replace("TEXTS", typed))
        assert load_config(path).sources[0].null_values == texts.split()


async def test_a_tailed_file_has_no_trailer(rig):
    with pytest.raises(ConfigError, match="drop skipLastLines"):
        await rig.pull(format="csv", mode="tail", skipLastLines=1)
