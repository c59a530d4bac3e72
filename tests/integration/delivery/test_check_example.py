"""`sftpost check` shows the files that a destination would write."""

import gzip
import hashlib
import re

import pytest

from tests.support.files import all_files
from tests.support.in_process import landed_paths, write_config

TYPES = ("string", "int64", "float64", "decimal(6,2)", "decimal(3,3)", "decimal(1,0)", "bool")
TYPES += ("date", "timestamp", "bytes", "json")
EVERY_TYPE = [{"name": f"c{number}", "type": name} for number, name in enumerate(TYPES)]
ONE_FILE = {"filePerBatch": True, "format": "csv"}


@pytest.fixture
def show(mock_sftp, check):
    """`show(*options, **settings)` gives the example's lines, without their indentation."""

    def run(*words, **settings):
        result = check(mock_sftp.settings(directory="in", **settings), "--offline", *words)
        assert (result.status, result.err) == (0, "")
        return [line.lstrip() for line in result.out.split("\n")[1:-1]]

    return run


@pytest.fixture
def sample(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data)
        return "--sample", tmp_path / name

    return write


def content(lines):
    return [line[2:] for line in lines if line.startswith("| ")]


def test_a_csv_name_without_a_format_gets_a_note(show):
    named = {"fileName": "students.csv", "filePerBatch": True}
    assert show(**named)[-1].endswith("the default, ndjson; set format")
    assert not [line for line in show(**named, format="ndjson") if line.startswith("note")]


def test_names_content_and_control_file(show, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    lines = show(
        **ONE_FILE,
        fileName="{recordType}.zip",
        entryName="{stem}.tsv",
        tempExtension=".part",
        encoding="utf-16",
        csv={"delimiter": "tab"},
        trailer="{records}\x1b ",
        controlFile={"lines": {"rows": "{records}", "key": {"credential": "API_KEY"}}},
    )
    assert re.fullmatch(r"temporary  in/TYPE\.zip\.[-\d]+\.part", lines.pop(2))
    assert lines == [
        "example for partner, from made-up records and X-Record-Type: TYPE",
        "path       in/TYPE.zip",
        "zip entry  TYPE.tsv",
        "content    csv in utf-16-le, then zip",
        "| <BOM>id<TAB>name<CR><LF>",
        "| 1<TAB>example<CR><LF>",
        "| 2<TAB>example<CR><LF>",
        "| 2<1B>·",
        "control    in/TYPE.zip.ctl",
        "| rows=2<LF>",
        "| key=<credential><LF>",
    ]


def test_a_sample_gives_what_a_delivery_gives(show, sample, mock_sftp, in_process):
    records = '{"city": "Zürich", "n": 1.10}\n{"city": "=1"}\n'.encode()
    settings = {**ONE_FILE, "fileName": "a.csv.gz", "encoding": "windows-1252"}
    settings["controlFile"] = {"text": "{bytes} {sha256}"}
    lines = show(*sample("mine.ndjson", records), **settings)
    assert all_files(mock_sftp.directory) == []
    (path,) = landed_paths(in_process(mock_sftp.settings(**settings)).post(records))
    stored = (mock_sftp.directory / path).read_bytes()
    *rows, control = content(lines)
    assert "content    csv in windows-1252, then gzip" in lines
    assert "".join(rows).replace("<CR><LF>", "\r\n").encode("cp1252") == gzip.decompress(stored)
    assert control == f"{len(stored)} {hashlib.sha256(stored).hexdigest()}"


@pytest.mark.parametrize("format_", ["ndjson", "json", "csv", "fixed", "parquet", "avro"])
def test_made_up_records_fit_every_type(show, format_):
    columns = [each | {"required": True} for each in EVERY_TYPE]
    columns = [each | {"width": 20} for each in columns] if format_ == "fixed" else columns
    assert show(format=format_, columns=columns)[0] == "example for partner, from made-up records"


@pytest.mark.parametrize(
    ("columns", "line"),
    [
        ([{"name": "Größe", "width": 2}], "Gr"),
        ([{"name": "city", "width": 4, "maxLength": 1}], "c···"),
        ([{"name": "a", "type": "float64", "width": 1}], "1"),
        ([{"name": "a", "type": "decimal(9,2)", "width": 2, "output": {"decimalMark": ""}}], "·1"),
        ([{"name": "a", "type": "date", "pattern": "%d%m%Y", "width": 10}], "2027-09-22"),
        (
            [{"name": "a", "from": "b.c.d", "width": 1}, {"name": "e", "value": "E", "width": 1}],
            "aE",
        ),
        (
            [{"name": "a", "type": "int64", "width": 1}, {"name": "b", "from": "a", "width": 1}],
            "11",
        ),
    ],
)
def test_made_up_records_fit_narrow_and_renamed_columns(show, columns, line):
    assert content(show(format="fixed", columns=columns))[0] == f"{line}<CR><LF>"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"format": "parquet"}, "columns    2: id int64, name string"),
        ({"format": "avro", "columns": EVERY_TYPE[2:4]}, "columns    2: c2 double, c3 decimal"),
        ({"format": "text"}, "| line 1<LF>"),
        ({"format": "bytes", "field": "body"}, "| line 1<LF>"),
        ({"format": "file", "fileName": "in_{stem}.asc"}, "path       in/in_example.asc"),
        ({"format": "file", "compression": "zip"}, "zip entry  example.dat"),
        ({"format": "file", "controlFile": {}}, "control    in/example.dat.ctl (empty)"),
    ],
)
def test_other_formats(show, settings, expected):
    assert expected in show(**settings)


def test_an_encrypted_file_shows_its_plain_text(show, gpg):
    lines = show(encrypt={"publicKey": gpg.public(gpg.new_key())}, controlFile={"text": "{name}"})
    assert "content    ndjson in utf-8, then gzip, then OpenPGP" in lines
    assert content(lines)[0] == '{"id":1,"name":"example"}<LF>'
    assert content(lines)[-1].endswith(".ndjson.gz.pgp")


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"n\nx\n", "record 1, field 'n'"), (b"n\n", "there is no record"), (b'n\n"', "quot")],
)
def test_a_refused_sample_does_not_fail_the_check(show, sample, data, reason):
    (line,) = show(*sample("a.csv", data), columns=[{"name": "n", "type": "int64"}])
    assert line.startswith("no example for partner, from a.csv: ")
    assert reason in line


def test_only_a_whole_file_may_be_a_compressed_sample(show, sample):
    option = sample("a.json.gz", gzip.compress(b"{}"))
    assert show(*option)[0].endswith("decompress it first")
    assert "path       in/a.json.gz" in show(*option, format="file")


def test_records_that_are_left_out_are_named(show, sample):
    columns = [{"name": "n", "type": "int64"}]
    lines = show(*sample("a.csv", b"n\n1\nx\n"), columns=columns, maxErrorCount=1)
    assert content(lines) == ['{"n":1}<LF>']
    assert lines[-1].startswith("left out   1, such as record 2, field 'n'")


def test_long_and_wide_files_are_cut_unless_one_destination_is_chosen(show, sample):
    wide = {"format": "csv", "columns": [{"name": f"c{n}"} for n in range(2000)]}
    assert max(map(len, show(**wide))) < 200
    assert content(show("--destination", "partner", **wide))[0].endswith(",c1999<CR><LF>")
    long = sample("a.txt", b"".join(b"%d\n" % n for n in range(50)))
    lines = show(*long, format="text", trailer="end")
    assert lines[-5:] == ["| 5<LF>", "(42 more lines)", "| 48<LF>", "| 49<LF>", "| end"]
    assert len(content(show(*long, "--destination", "partner", format="text"))) == 50


def test_examples_come_before_the_results_even_if_a_check_fails(mock_sftp, command, tmp_path):
    bad = mock_sftp.settings(id="bad", directory="missing")
    config = write_config(tmp_path, bad, mock_sftp.settings())
    result = command("check", "--config", config)
    *examples, _journal, first, second = result.out.splitlines()[1:]
    assert (result.status, len(examples)) == (1, 12)
    assert first.startswith("FAIL  destination bad: ")
    assert second.startswith("ok    destination partner: ")
    assert command("check", "--config", config, "--destination", "partner").status == 0
    assert all_files(mock_sftp.directory) == []


def test_fifty_destinations_take_a_line_each(mock_sftp, command, tmp_path):
    each = {"format": "file", "directory": "in", "controlFile": {}}
    config = write_config(tmp_path, *(mock_sftp.settings(id=f"d{n}", **each) for n in range(50)))
    *examples, advice = command("check", "--offline", "--config", config).out.splitlines()[1:]
    expected = [f"      example for d{n}, from example.dat: in/example.dat" for n in range(50)]
    assert (examples, "--destination" in advice) == (expected, True)


@pytest.mark.parametrize("option", ["--sample", "--destination"])
def test_an_option_that_names_nothing_is_refused(mock_sftp, check, option):
    result = check(mock_sftp.settings(), option, "absent")
    assert (result.status, result.out) == (2, "")
    assert "absent" in result.err


def fixed(**column):
    return {"format": "fixed", "columns": [{"name": "a", **column}]}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"entryName": "a.csv"}, "entryName: needs compression: zip"),
        ({**ONE_FILE, "fileName": "a.csv", "entryName": "a"}, "entryName: needs compression: zip"),
        ({**ONE_FILE, "fileName": "a" * 150, "prefix": "b" * 100}, "is too long"),
        ({"format": "file", "fileName": "a" * 225, "controlFile": {}}, "is too long"),
        ({**ONE_FILE, "fileName": "a.ctl", "controlFile": {}}, "as only a control file may"),
        (
            {"format": "file", "fileName": "a" * 200, "controlFile": {"name": "{name}{name}"}},
            "controlFile.name gives",
        ),
        ({**ONE_FILE, "fileName": "a;b.csv", "preamble": "H;{name}"}, "separates values"),
        ({**ONE_FILE, "fileName": "é.csv", "preamble": "{name}", "encoding": "ascii"}, "lacks"),
        ({"extension": "prg", "tempExtension": ".prg"}, "as only an unfinished file may"),
        (fixed(type="date", width=8), "columns[0].width: no value fits, not even '2028-05-01'"),
        (fixed(type="bool", width=1), "no value fits, not even 'true'"),
        (fixed(type="decimal(5,2)", width=3), "no value fits, not even '0.00'"),
    ],
)
def test_a_destination_that_could_write_no_file_stops_the_start(mock_sftp, check, settings, words):
    result = check(mock_sftp.settings(**settings), "--offline")
    assert (result.status, words in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    "settings",
    [
        {**ONE_FILE, "entryName": "a.csv"},
        {"format": "text", "filePerBatch": True, "preamble": "{name:8}"},
        {"format": "file", "fileName": "{name}", "controlFile": {"name": "a{name}"}},
    ],
)
def test_one_that_works_with_the_right_name_starts(show, settings):
    assert "example for partner" in show(**settings)[0]
