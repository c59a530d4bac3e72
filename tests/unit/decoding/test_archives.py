"""bzip2, xz, and zip and tar archives with several files."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import pytest
import zstandard

from app.compression import archives
from app.compression.reading import decompress
from app.errors import ClientError, MalformedError, TooLargeError, UnsupportedError
from tests.support.source_files import originals_in, records_in
from tests.support.source_reading import assert_resumes, blocks_of, outcome, records

FILES = {
    "a.csv": b"id,n\n1,5\nend\n",
    "__MACOSX/._a.csv": b"\0\5\x16\7",
    "sub/._b.csv": b"\0\5\x16\7",
    "sub/.DS_Store": b"\0\0\0\1Bud1",
    "sub/empty.csv": b"",
    "sub/" + "é" * 60 + ".csv.gz": gzip.compress(b"\xef\xbb\xbfn,id\r\n6,2\r\nend"),
}
CODECS = {".bz2": bz2.compress, ".xz": lzma.compress}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    output, link = io.BytesIO(), zipfile.ZipInfo("link.csv")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(output, "w", method) as archive:
        archive.mkdir("sub")
        archive.writestr(link, "a.csv")
        for name, data in files.items():
            archive.writestr(name, data)
    return output.getvalue()


def tarred(files, form=tarfile.PAX_FORMAT):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=form) as archive:
        for kind in (tarfile.DIRTYPE, tarfile.SYMTYPE):
            other = tarfile.TarInfo("other.csv")
            other.type, other.linkname = kind, "x" * 150
            archive.addfile(other)
        for name, data in files.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return output.getvalue()


@pytest.mark.parametrize("ending", CODECS)
def test_every_stream_is_read_and_damage_anywhere_is_refused(ending):
    first, second = CODECS[ending](b"id\n1\n"), CODECS[ending](b"2\n")
    assert len(records("csv", first + bytes(4) + second, f"a.csv{ending}")) == 2
    cut = [(first + second)[:size] for size in range(1, len(first + second)) if size != len(first)]
    for data in [*cut, bytes(99), first + b"X" + second[1:], first + b"more text, not compressed"]:
        with pytest.raises(MalformedError, match="cut off or damaged"):
            records("csv", data, f"a.csv{ending}")
    with pytest.raises(MalformedError, match=r"set `compression: (bzip2|xz)` on the source"):
        records("csv", first)


def test_an_xz_header_cannot_claim_gigabytes():
    data = bytearray(lzma.compress(b"id\n1\n"))
    data[16] = 40  # a dictionary of 4 GiB
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    with pytest.raises(TooLargeError, match="96 MiB of memory"):
        records("csv", bytes(data), "a.xz")


def test_a_small_member_that_expands_is_read_in_steps():
    data = zipped({"a": bytes(2**24)}, zipfile.ZIP_BZIP2)
    tracemalloc.start()
    try:
        assert sum(map(len, decompress("zip", io.BytesIO(data)))) == 2**24
        assert tracemalloc.get_traced_memory()[1] < 2**23 + 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("x.ZIP", zipped(FILES)),
        ("x.zip", zipped(FILES, zipfile.ZIP_BZIP2)),
        ("x.zip", zipped(FILES, zipfile.ZIP_LZMA)),
        ("x.tar", tarred(FILES)),
        ("x.tgz", gzip.compress(tarred(FILES, tarfile.GNU_FORMAT))),
        ("x.tar.gz", tarred(FILES)),  # as a browser may save it
        ("x.tar.bz2", bz2.compress(tarred(FILES))),
        ("x.txz", lzma.compress(tarred(FILES))),
        ("x.tar.zst", zstandard.compress(tarred(FILES))),
        ("x.tar", b"".join(tarred(dict([file])) for file in FILES.items())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_member_is_read_as_a_file(name, data):
    found = records("csv", data, name, skipLastLines=1, addFields={"in": "path", "of": "member"})
    first, *_, last = FILES
    assert found == [
        {"id": "1", "n": "5", "in": name, "of": first},
        {"id": "2", "n": "6", "in": name, "of": last},
    ]


def test_members_chooses_files_and_must_match_one():
    data = zipped({"README": b"\0" * 9, "a.csv": b"id\n1\n", "sub\\B.CSV": b"id\n2\n"})
    for glob, ids in [("*.csv", "12"), ("sub/*", "2"), ("b.csv", "2"), ("./a.csv", "1")]:
        assert records("csv", data, "x.zip", members=glob) == [{"id": n} for n in ids]
    with pytest.raises(MalformedError, match=r"members matches no file .* 'README'"):
        records("csv", data, "x.zip", members="*.tsv")
    with pytest.raises(MalformedError, match=r"not text.* \(in the archive's file 'README'\)"):
        records("csv", data, "x.zip")


def test_joined_zip_archives_are_refused_but_a_self_extracting_one_is_read():
    first, second = zipped({"a.csv": b"id\n1\n"}), zipped({"b.csv": b"id\n2\n"})
    with pytest.raises(MalformedError, match="several zip archives"):
        records("csv", first + second, "x.zip")
    assert records("csv", b"MZ program" + second, "x.zip") == [{"id": "2"}]


def test_a_hard_link_is_not_passed_over():
    def with_link(name):
        link = tarfile.TarInfo(name)
        link.type, link.linkname = tarfile.LNKTYPE, "a.csv"
        return tarred({"a.csv": b"id\n1\n"}) + link.tobuf() + bytes(1024)

    with pytest.raises(MalformedError, match="--hard-dereference"):
        records("csv", with_link("b.csv"), "x.tar")
    assert records("csv", with_link("a.csv"), "x.tar") == [{"id": "1"}]
    assert records("csv", with_link("b.txt"), "x.tar", members="*.csv") == [{"id": "1"}]


def test_a_bad_record_names_its_member_and_its_line_there():
    data = tarred({"a.csv": b"id,n\n1,5\n", "b.csv": b"id,n\n2\n3,4\n"})
    good, [bad] = outcome("csv", data, "x.tar")
    assert len(good) == 2
    assert bad.startswith("line 2 has 1 cell")
    assert bad.endswith("(in the archive's file 'b.csv')")


@pytest.mark.parametrize(("name", "pack"), [("x.zip", zipped), ("x.tar", tarred)])
@pytest.mark.parametrize("kind", ["csv", "json"])
def test_a_position_identifies_the_member(name, pack, kind):
    def content(count):
        rows = [b'"%09999d"' % n for n in range(count)]
        if kind == "csv":
            return b"\n".join([b"id", *rows])
        return b"[%b]" % b",".join(b'{"id":%b}' % row for row in rows)

    data = pack({"a": content(1), "b": content(1), "c": content(150), "d": content(1)})
    assert len(records_in(assert_resumes(kind, data, name))) == 153


def test_a_damaged_archive_is_never_taken_for_a_shorter_one():
    files = {"a.csv": b"id\n1\n", "b.csv": b"id\n2\n"}
    tar, stored = tarred(files), zipped(files, zipfile.ZIP_STORED)
    second = tar.index(b"./b.csv")
    for name, data in [
        *(("x.tar", tar[:size]) for size in range(256, second + 1025, 256)),
        ("x.tar", tar.replace(b"./b.csv", b"./c.csv")),
        ("x.tgz", gzip.compress(tar)[:-1]),
        ("x.zip", stored[:-1]),
        ("x.zip", stored.replace(b"id\n2", b"id\n3")),
    ]:
        with pytest.raises(MalformedError, match="cut off or damaged"):
            records("csv", data, name)


def test_archives_that_are_refused(monkeypatch):
    one = {"a.csv": b"id\n1\n"}
    header = tarfile.TarInfo("long")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**32
    for name, data, cause in [
        ("x.zip", zipped({}), "holds 0 files"),
        ("x.zip", zipped({"y.zip": zipped(one)}), "an archive inside an archive"),
        ("x.tar", tarred(one) * 2, "two files named 'a.csv'"),
        ("x.tar", header.tobuf(tarfile.GNU_FORMAT) + bytes(2**12), "damaged"),
        ("x.dat", tarred(one), "set `compression: tar`"),
    ]:
        with pytest.raises(ClientError, match=cause):
            records("csv", data, name)
    monkeypatch.setattr(archives, "_MAX_DIRECTORY_BYTES", 100)
    with pytest.raises(TooLargeError, match="list of files"):
        records("csv", zipped(FILES), "x.zip")


def test_a_password_is_named():
    data = bytearray(zipped({"a.csv": b"id\n1\n"}))
    data[data.rindex(b"PK\1\2") + 8] |= 1
    with pytest.raises(UnsupportedError, match="has a password"):
        records("csv", bytes(data), "x.zip")


def test_a_blob_is_unpacked_from_tar_only_if_compression_says_so():
    def blobs(data, name, **options):
        return originals_in(blocks_of("blob", data, name, keep_originals=True, **options))

    tar = tarred({"a.gz": b"1", "b.zip": b"2"})
    assert blobs(gzip.compress(tar), "x.tar.gz") == [tar]
    assert blobs(b"BZh", "x.bz2") == [b"BZh"]
    assert blobs(gzip.compress(tar), "x.tar.gz", compression="tar") == [b"1", b"2"]
