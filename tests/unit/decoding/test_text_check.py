"""Bodies, source files and `send` agree on what is text, and on where its lines end."""

import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pyarrow as pa
import pysequoia
import pytest

from app.client.inputs import Input
from app.errors import MalformedError
from app.records.base import Rejects
from tests.support.bodies import NDJSON, decode, objects
from tests.support.source_files import parts_of, read, reading_for, records_in, written

MEDIA_TYPES = {
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "text": "text/plain",
    "ndjson": NDJSON,
    "json": "application/json",
}
TABLE = "id,city\n1,Zürich\n2,Köln\n"
OBJECTS = '{"id":"1","city":"Zürich"}\n{"id":"2","city":"Köln"}\n'
RECORDS = [{"id": "1", "city": "Zürich"}, {"id": "2", "city": "Köln"}]
SAMPLES = {
    "csv": (TABLE, RECORDS),
    "tsv": (TABLE.replace(",", "\t"), RECORDS),
    "text": (TABLE, [{"_raw": line} for line in TABLE.split()]),
    "ndjson": (OBJECTS, RECORDS),
    "json": (OBJECTS, RECORDS),
}


@pytest.fixture(params=["body", "source", "send"])
def records(request, tmp_path):
    """Reads bytes through one entry, with room for any number of bad records."""

    def body(kind, data, charset=None):
        content_type = MEDIA_TYPES[kind] + (f"; charset={charset}" if charset else "")
        groups = decode(data, content_type, rejects=Rejects(10**6))
        return objects(groups[""]) if groups else []

    def source(kind, data, charset=None):
        return records_in(
            parts_of(data, reading_for(kind, encoding=charset), step=7 + len(data) // 9)
        )

    def send(kind, data, charset=None):
        (tmp_path / "file").write_bytes(data)
        with Input(str(tmp_path / "file"), kind, charset=charset).open() as (
            layout,
            _,
        ):
            batches = layout.batches(lambda: 16 + len(data) // 9)
            bodies = [b"".join(layout.body(batch.data)) for batch in batches]
        return [row for sent in bodies for row in objects(decode(sent, layout.content_type)[""])]

    return {"body": body, "source": source, "send": send}[request.param]


def tar(kind):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=kind) as archive:
        archive.addfile(tarfile.TarInfo("orders.csv"))
    return file.getvalue()


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("orders.csv", TABLE)
    return file.getvalue()


def encrypted(*, armor, passphrase=False):
    if passphrase:
        return pysequoia.encrypt(b"1", passwords=["secret"], armor=armor)
    key = pysequoia.Tsk.generate("us").extract_certificate()
    return pysequoia.encrypt(b"1", recipients=[key], armor=armor)


NOT_TEXT = [
    ("gzip", gzip.compress(TABLE.encode())),
    ("bzip2", bz2.compress(TABLE.encode())),
    ("xz", lzma.compress(TABLE.encode())),
    ("zstd", pa.compress(TABLE.encode(), "zstd", asbytes=True)),
    ("lz4", pa.compress(TABLE.encode(), "lz4", asbytes=True)),
    ("zip archive", zipped()),
    ("tar archive", tar(tarfile.GNU_FORMAT)),
    ("tar archive", tar(tarfile.PAX_FORMAT)),
    ("PDF", b"%PDF-1.7\n1 0 obj\n"),
    ("Parquet", written("parquet", RECORDS, compression="none").data),
    ("Avro", written("avro", RECORDS, compression="none").data),
    ("armored OpenPGP", encrypted(armor=True)),
    ("binary OpenPGP", encrypted(armor=False)),
    ("binary OpenPGP", encrypted(armor=False, passphrase=True)),
    ("binary, not text", random.Random(1).randbytes(500)),
    ("NUL bytes", bytes(100)),
]


@pytest.mark.parametrize(("cause", "data"), NOT_TEXT, ids=[cause for cause, _ in NOT_TEXT])
def test_what_is_not_text_is_refused_by_name(records, cause, data):
    for kind in SAMPLES:
        for charset in (None, "latin-1"):
            with pytest.raises(MalformedError, match=cause):
                records(kind, data, charset)
        with pytest.raises(MalformedError):
            records(kind, data, "utf-16-le")


@pytest.mark.parametrize(
    ("actual", "stated", "advised"),
    [
        ("utf-8", "utf-16-le", "utf-8"),
        ("utf-8", "utf-16", "utf-8"),
        ("utf-8", "utf-32-be", "utf-8"),
        ("utf-8", "windows-1252", "utf-8"),
        ("utf-8-sig", "latin-1", "utf-8"),
        ("utf-8-sig", "utf-16-be", "utf-8"),
        ("utf-16", None, "utf-16"),
        ("utf-16", "utf-16-be", "utf-16"),
        ("utf-16-le", None, "utf-16-le"),
        ("utf-16-be", "latin-1", "utf-16-be"),
        ("utf-16-be", "utf-16-le", "utf-16-be"),
        ("utf-16-le", "utf-16", "utf-16-le"),
        ("utf-32", "utf-16", "utf-32"),
        ("utf-32-le", None, "utf-32-le"),
        ("utf-32-le", "utf-16-le", "utf-32-le"),
    ],
)
def test_a_wrong_charset_is_refused_and_the_advised_one_reads_it(records, actual, stated, advised):
    for kind, (text, expected) in SAMPLES.items():
        data = text.encode(actual)
        with pytest.raises(MalformedError, match=f"(charset=|encoding: ){advised}`"):
            records(kind, data, stated)
        assert records(kind, data, advised) == expected


@pytest.mark.parametrize("line", ["Привет", "日本語のテキスト", "一二三"])
@pytest.mark.parametrize("charset", ["utf-16-le", "utf-16-be"])
def test_utf16_in_other_scripts_needs_its_name_too(records, line, charset):
    data = f"{line}\n{line}\n".encode(charset)
    assert records("text", data, charset) == [{"_raw": line}] * 2
    with pytest.raises(MalformedError, match="UTF-16"):
        records("text", data)


def test_armor_that_was_saved_as_utf16_is_refused(records):
    with pytest.raises(MalformedError, match="armored OpenPGP"):
        records("csv", encrypted(armor=True).decode().encode("utf-16"), "utf-16")


@pytest.mark.parametrize(
    "name", ["PK", "BZh", "BZh9", "PAR1", "Obj", "%PDF", "7z", "Rar!", "ARROW1", "ustar", "É"]
)
def test_text_that_starts_like_a_signature_is_read(records, name):
    assert records("csv", f"{name},b\n1,2\n".encode()) == [{name: "1", "b": "2"}]
    assert records("text", f"{name}\n".encode()) == [{"_raw": name}]


@pytest.mark.parametrize(
    ("line", "charset"),
    [
        ("ends in NUL\0", "utf-8"),
        ("ends in a NUL \0", "utf-8"),
        ("\x1b[31mred\x1b[0m\x07", "utf-8"),
        ("".join(map(chr, range(14, 32))), "utf-8"),
        ("Größe „Fuß“ É", "cp1252"),
        ("联通", "gbk"),
        ("Привет, мир", "cp1251"),
        ("Hello", "cp500"),
    ],
)
def test_unusual_text_is_read(records, line, charset):
    assert records("text", f"{line}\n".encode(charset), charset) == [{"_raw": line}]


@pytest.mark.parametrize("kind", SAMPLES)
def test_cr_line_ends_and_a_final_ctrl_z_change_nothing(records, kind):
    text, expected = SAMPLES[kind]
    for lines in (text, text.replace("\n", "\r"), text.replace("\n", "\r\n")):
        for saved in (lines, lines.rstrip(), lines + "\x1a", lines.rstrip() + "\x1a" * 20):
            assert records(kind, saved.encode()) == expected
            assert records(kind, saved.encode("utf-16"), "utf-16") == expected


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("ending", ["\x1a\n", "\r\n\x1a\r\n"])
def test_a_line_end_may_follow_the_final_ctrl_z(records, kind, ending):
    text, expected = SAMPLES[kind]
    assert records(kind, (text.rstrip() + ending).encode()) == expected


@pytest.mark.parametrize("value", ["NESTLÉ®", "CAFÉ\u2019s", "groß…"])
def test_windows_1252_that_is_valid_utf8_by_chance_is_read(records, value):
    data = f"{value}\n".encode("windows-1252") * 30
    assert records("text", data, "windows-1252") == [{"_raw": value}] * 30


@pytest.mark.parametrize("charset", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["Привет", "Привет мир"])
def test_one_line_of_cyrillic_utf16_is_not_taken_for_utf8(records, line, charset):
    assert records("text", line.encode(charset), charset) == [{"_raw": line}]
    with pytest.raises(MalformedError, match=charset):
        records("text", line.encode(charset))


def test_ascii_is_not_read_as_ebcdic(records):
    assert records("text", "a\nb\n".encode("cp037"), "cp037") == [{"_raw": "a"}, {"_raw": "b"}]
    with pytest.raises(MalformedError, match="looks like UTF-8"):
        records("text", b"a\nb\n", "cp037")


def test_joined_text_files_lose_their_boms(records):
    assert records("text", "\ufeffa\n".encode() * 3) == [{"_raw": "a"}] * 3


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("header", ["id amount", "\ufeffid"])
def test_joined_text_files_lose_their_headers(header, line_end):
    data = f"{header}{line_end}1 id amount{line_end}".encode()
    assert read("text", data * 3, header=True) == [{"_raw": "1 id amount"}] * 3


def test_a_tailed_text_file_remembers_its_header():
    data = b"title\nid amount\n1 2\n"
    settings = {"header": True, "skipLines": 1, "growing": True}
    end = parts_of(data, reading_for("text", **settings))[-1].end
    assert read("text", data + b"id amount\n3 4\n", resume=end, **settings) == [{"_raw": "3 4"}]


def test_a_line_that_equals_a_header_of_one_word_is_refused():
    data = b"word\nzebra\nword\n"
    with pytest.raises(MalformedError, match="line 3 repeats the header"):
        read("text", data, header=True)
    assert read("text", data, skipLines=1) == [{"_raw": "zebra"}, {"_raw": "word"}]


def test_a_ctrl_z_or_a_cr_inside_a_line_stays(records):
    lines = ["a" + "\x1a" * 30 + "b", "10%\r20%", "\x1ac"]
    data = "".join(f"{line}\n" for line in lines).encode()
    assert records("text", data) == [{"_raw": line} for line in lines]


def test_cr_lines_are_read_past_the_first_block_unless_a_line_feed_follows(records):
    lines = [f"{n:01000}" for n in range(2500)]
    data = "\r".join(lines).encode()
    assert [record["_raw"] for record in records("text", data)] == lines
    with pytest.raises(MalformedError, match="one kind of line end"):
        records("text", data + b"\na\rb\r")


def test_joined_ndjson_files_may_each_have_a_bom(records):
    assert records("ndjson", OBJECTS.encode("utf-8-sig") * 2) == RECORDS * 2


@pytest.mark.parametrize(
    ("kind", "options"), [("csv", {}), ("ndjson", {}), ("text", {"delimiter": "\r"})]
)
def test_a_tail_delivers_each_cr_line_once_it_is_whole(kind, options):
    text, expected = SAMPLES[kind]
    data = text.replace("\n", "\r").encode()
    seen, position = [], None
    for length in range(len(data) + 1):
        parts = parts_of(data[:length], reading_for(kind, growing=True, resume=position, **options))
        seen += records_in(parts)
        position = parts[-1].end if parts else position
    assert seen == expected


def test_a_tailed_log_may_start_with_the_hole_that_truncation_leaves():
    assert read("text", bytes(20) + b"a\nb\n", growing=True)[1] == {"_raw": "b"}


def test_escaped_lines_may_hold_a_signature_but_not_be_compressed():
    assert read("blob", b"\x1f\x8b\\r\n", framing="escapedLines") == [{"body": "H4sN"}]
    with pytest.raises(MalformedError, match="gzip"):
        read("blob", gzip.compress(random.Random(1).randbytes(5000)), framing="escapedLines")
