"""Receivers' published rules are met by configuration alone.

Each test runs `sftpost serve` against a real server, watches the folder as the receiver would, and
spells out the expected bytes. Five of them run a recipe of docs/recipes.md.
"""

import ctypes
import hashlib
import io
import json
import os
import re
import struct
import subprocess
import sys
import zipfile
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
import yaml

from tests.support.ftp_servers import Vsftpd
from tests.support.in_process import failure, landed_paths
from tests.support.manual import recipes
from tests.support.openssh import OpenSSH
from tests.support.programs import require

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")]

EVENTS = {0x2: "written", 0x4: "attributes", 0x80: "appeared", 0x100: "appeared", 0x200: "removed"}
TAG = r"\.\d+-\d+-\d{9}"


class Receiver:
    """Records what happens to each name in a folder, in order."""

    def __init__(self, folder):
        self.folder, self._events, libc = folder, [], ctypes.CDLL(None)
        self._queue = os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0)
        assert libc.inotify_add_watch(self._queue.fileno(), bytes(folder), sum(EVENTS)) > 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._queue.close()

    @property
    def events(self):
        while data := self._queue.read(65536):
            while data:
                _, mask, _, size = struct.unpack_from("iIII", data)
                name, data = data[16 : 16 + size].rstrip(b"\0").decode(), data[16 + size :]
                self._events.append((EVENTS[mask], name))
        return self._events

    def arrivals(self):
        """The visible names in their order. None may have been changed or removed afterwards."""
        visible = [(event, name) for event, name in self.events if not name.startswith(".")]
        assert {event for event, _ in visible} == {"appeared"}, visible
        return [name for _, name in visible]

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


@pytest.fixture
def watch(running):
    return lambda server: running(Receiver(server.directory))


@pytest.fixture
def follow(start_service, watch, tmp_path):
    """Runs a recipe with the test server's address, credentials and folder. Gives the receiver."""

    def run(name, server):
        text, command = recipes()[name]
        (recipe,) = yaml.safe_load(text)["destinations"]
        connection = server.settings(directory=server.remote_directory)
        assert connection["type"] == recipe["type"]
        receiver = watch(server)
        receiver.service = start_service({"destinations": [recipe | connection]})
        require("curl", "curl")
        command = command.replace("http://127.0.0.1:8080", f"--noproxy '*' {receiver.service.url}")
        response = json.loads(subprocess.check_output(["sh", "-c", command], cwd=tmp_path))
        assert "files" in response, response
        return receiver

    return run


def zip_of(entries):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        for name, content in entries.items():
            writer.writestr(name, content)
    return archive.getvalue()


def time_in(digits, zone):
    return datetime.strptime(digits, "%Y%m%d%H%M%S").replace(tzinfo=zone)


def test_clever_gets_fixed_names_that_are_overwritten(openssh, serve, watch):
    receiver = watch(openssh)
    service = serve(openssh, format="csv", prefix="", filePerBatch=True, ifExists="replace")
    for name, records in [
        ("schools.csv", [{"School_id": "7", "School_name": "Elm, North"}]),
        ("students.csv", [{"Student_id": "001", "Last_name": "Old"}]),
        ("students.csv", [{"Student_id": "001", "Last_name": "Peña"}, {"Student_id": "002"}]),
    ]:
        assert landed_paths(service.post(records, headers={"X-File-Name": name})) == [name]
    assert receiver.arrivals() == ["schools.csv", "students.csv", "students.csv"]
    assert receiver.files() == {
        "schools.csv": b'School_id,School_name\r\n7,"Elm, North"\r\n',
        "students.csv": b"Student_id,Last_name\r\n001,Pe\xc3\xb1a\r\n002,\r\n",
    }


def test_oneroster_gets_a_zip_of_several_tables_under_a_fixed_name(openssh, serve, watch):
    receiver = watch(openssh)
    service = serve(openssh, format="file", fileName="oneroster.zip", ifExists="replace")
    for day in (b"1", b"2"):
        archive = zip_of({"manifest.csv": b"propertyName,value\r\n", "users.csv": b"id\r\n" + day})
        assert landed_paths(service.put(f"export-{day.decode()}.zip", archive)) == ["oneroster.zip"]
        assert receiver.files() == {"oneroster.zip": archive}
    assert receiver.arrivals() == ["oneroster.zip"] * 2


def test_adobe_gets_tabs_under_comments_and_then_an_empty_fin(openssh, follow):
    receiver = follow("adobe", openssh)
    data, fin = receiver.arrivals()
    assert re.fullmatch(r"returns_\d{8}_[0-9a-f]{8}\.txt", data)
    assert fin == data.replace(".txt", ".fin")
    assert receiver.files() == {
        data: b"# Generic data source\n"
        b"#\tProduct\tReturns\n"
        b"Date\tEvar 1\tEvent 1\n"
        b'01/31/2027\t27" monitor\t3\n',
        fin: b"",
    }
    assert receiver.service.post([{"day": "2027-01-31", "product": "a\tb"}]).status_code == 422


def test_google_merchant_gets_a_streamed_feed_under_its_registered_name(openssh, serve, watch):
    receiver = watch(openssh)
    settings = {"fileName": "products.xml", "ifExists": "replace", "maxFileBytes": 4 * 10**9}
    service = serve(openssh, format="file", **settings)
    items = [b"<item><g:id>%d</g:id></item>\n" % number * 20_000 for number in range(20)]
    feed = [b"<rss>\n", *items, b"</rss>\n"]
    assert landed_paths(service.put("", b"<rss/>\n")) == ["products.xml"]
    assert landed_paths(service.put("", iter(feed))) == ["products.xml"]
    assert receiver.arrivals() == ["products.xml"] * 2
    digests = {name: hashlib.sha256(data).digest() for name, data in receiver.files().items()}
    assert digests == {"products.xml": hashlib.sha256(b"".join(feed)).digest()}


def test_oracle_gets_a_zip_with_a_named_entry_and_then_complete(openssh, follow):
    started = datetime.now(UTC).replace(microsecond=0)
    receiver = follow("oracle", openssh)
    data, complete = receiver.arrivals()
    (digits,) = re.fullmatch(r"CLRPC_(\d{14})_S\.zip", data).groups()
    assert started <= time_in(digits, UTC) <= datetime.now(UTC)
    assert complete == f"{data}.complete"
    assert receiver.files().keys() == {data, complete}
    assert receiver.files()[complete] == b""
    with zipfile.ZipFile(receiver.folder / data) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert entries == {f"CLRPC_{digits}.csv": b"100450,12,19.9900\r\n"}


def test_datev_gets_windows_1252_with_a_metadata_line(openssh, follow):
    started = datetime.now(UTC).replace(microsecond=0)
    receiver = follow("datev", openssh)
    (name,) = receiver.arrivals()
    digits = "".join(re.fullmatch(r"EXTF_Buchungsstapel_(\d{8})_(\d{6})\.csv", name).groups())
    either = [time_in(digits, ZoneInfo("Europe/Berlin")).replace(fold=fold) for fold in (0, 1)]
    assert any(started <= time <= datetime.now(UTC) for time in either)
    assert receiver.files() == {
        name: b'"EXTF";700;21;"Buchungsstapel";13;%s000\r\n'
        b'"Umsatz";"Soll/Haben-Kennzeichen";"Konto";"Belegdatum";"Buchungstext"\r\n'
        b'1190,50;"S";8400;0102;"B\xfcro ""S\xfcd""; 5 \x80"\r\n' % digits.encode()
    }
    record = {"payment": {"amount": 1}, "account": 1, "paid": "2027-02-01", "text": "Łódź"}
    assert receiver.service.post([record]).status_code == 422


def test_illinois_gets_fixed_width_over_ftps_with_a_trailer_and_0x1a(running, follow):
    receiver = follow("dhs", running(Vsftpd(tls="explicit")))
    assert "SERVICES.DAT" in failure(receiver.service.post([{"client": 1}]))
    assert receiver.arrivals() == ["SERVICES.DAT"]
    assert receiver.files() == {
        "SERVICES.DAT": b"D000004711Miller      202701290012550\r\n"
        b"D000000052Ng                  0000800\r\n"
        b"T0000020000013350\r\n"
        b"\x1a"
    }


def test_worldpay_gets_a_prg_with_mode_664_that_becomes_an_asc(openssh, follow, tmp_path):
    batch = b'<?xml version="1.0"?>\r\n<batch id="17">\xc3\xa9</batch>'
    (tmp_path / "batch_0017.xml").write_bytes(batch)
    receiver = follow("worldpay", openssh)
    assert receiver.files() == {"batch_0017.asc": batch}
    assert (receiver.folder / "batch_0017.asc").stat().st_mode & 0o777 == 0o664
    (_, temporary), *_ = events = receiver.events
    assert re.fullmatch(rf"batch_0017\.asc{TAG}\.prg", temporary)
    assert [event for event, name in events if name != temporary] == ["appeared"]
    before_the_rename = events[: events.index(("appeared", "batch_0017.asc"))]
    assert {event for event, _ in before_the_rename} == {"appeared", "attributes", "written"}


def test_globalscape_gets_a_key_and_a_password_in_one_sign_in(running, serve, watch):
    both = ["PasswordAuthentication yes", "AuthenticationMethods publickey,password"]
    server = running(OpenSSH(config=[*both, "LogLevel VERBOSE"]))
    receiver, password = watch(server), {"file": str(server.password_file)}
    service = serve(server, password=password, format="csv", fileName="a.csv", filePerBatch=True)
    assert landed_paths(service.post([{"id": 1}])) == receiver.arrivals() == ["a.csv"]
    assert receiver.files() == {"a.csv": b"id\r\n1\r\n"}
    assert re.search("(?s)Partial publickey.*Accepted password", server.logs)
