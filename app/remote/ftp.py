"""One signed-in FTP connection. Everything here blocks, and `call` raises only `RemoteError`."""

import calendar
import ftplib
import posixpath
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..errors import Cause, RemoteError
from .base import DeniedError, Entry, Kind, MissingError, UnableError
from .ftp_dial import FAULTS, from_wire, to_wire

T = TypeVar("T")

_KINDS = {"file": Kind.FILE, "dir": Kind.FOLDER, "cdir": Kind.FOLDER}
_UNKNOWN_COMMAND = ("500", "502", "504")
_STEP_BYTES = 2**20


class FtpConnection:
    def __init__(self, ftp: ftplib.FTP) -> None:
        self.closed = False
        self._ftp = ftp
        self._data: socket.socket | None = None
        self._home = "/"
        self._has_facts = False

    def greet(self, _: str) -> None:
        self._home = from_wire(self._ftp.pwd()) or "/"
        with suppress(ftplib.error_perm):
            self._has_facts = "MLST" in self._ftp.sendcmd("FEAT").upper()
        for option in ("UTF8 ON", "MLST type;size;modify;unique;"):
            with suppress(ftplib.error_perm, ftplib.error_temp):
                self._ftp.sendcmd(f"OPTS {option}")

    def call(self, doing: str, path: str, action: Callable[["FtpConnection", str], T]) -> T:
        doing = f"{doing} {path or '.'}"
        if "\r" in path or "\n" in path:
            raise UnableError(f"{doing}: FTP cannot name a file that has a line break")
        try:
            return action(self, path)
        except _AbsentError:
            raise MissingError(f"{doing}: file not found") from None
        except (ftplib.error_perm, ftplib.error_temp) as error:
            answer = f"{doing}: the server answered {from_wire(str(error))[:200]!r}"
            if str(error).startswith(_UNKNOWN_COMMAND):
                raise UnableError(answer) from None
            if str(error).startswith(("55", "45")):
                raise DeniedError(answer) from None
            self.close()
            raise RemoteError(answer, Cause.CONNECTION) from None
        except TimeoutError:
            self.close()
            remedy = "Check the server, and that its passive ports can be reached"
            raise RemoteError(f"{doing}: no answer in time. {remedy}", Cause.STALL) from None
        except (*FAULTS, ValueError, AttributeError):  # the last two: closed from another thread
            self.close()
            raise RemoteError(f"{doing}: the connection was lost", Cause.CONNECTION) from None

    def interrupt(self) -> None:
        """Makes a call in another thread fail now."""
        self.closed = True
        for held in (self._data, self._ftp.sock):
            with suppress(OSError):
                if held:
                    socket.socket.shutdown(held, socket.SHUT_RDWR)

    def close(self) -> None:
        self.closed = True
        if self._data:
            self._data.close()
        self._ftp.close()

    def entries(self, folder: str) -> list[Entry]:
        # Listed by name, a missing or unreadable folder would look empty.
        self._or_absent(folder, lambda: self._send("CWD", folder))
        if self._has_facts:
            listed = [_facts(line) for line in self._lines("MLSD")]
            entries = [_entry(*one) for one in listed if one[1].get("type") not in ("cdir", "pdir")]
        else:
            names = map(posixpath.basename, self._lines("NLST"))
            entries = [Entry(name, Kind.OTHER, None, None) for name in names]
        return [entry for entry in entries if entry.name not in ("", ".", "..")]

    def stat(self, path: str) -> Entry:
        name = posixpath.basename(path)
        if self._has_facts:
            entry = _entry(name, self._or_absent(path, lambda: self._facts_of(path)))
            if entry.kind is not Kind.OTHER:
                return entry
        try:
            size = int(self._send("SIZE", path).split()[1])
        except ftplib.error_perm:
            self._or_absent(path, lambda: self._send("CWD", path))
            return Entry(name, Kind.FOLDER, None, None)
        try:
            return Entry(name, Kind.FILE, size, _time(self._send("MDTM", path)[4:]))
        except ftplib.error_perm:
            return Entry(name, Kind.FILE, size, None)

    def real_path(self, path: str) -> str:
        try:
            self._send("CWD", path)
        except ftplib.error_perm:
            self._send("CWD", posixpath.dirname(path))
            return posixpath.join(from_wire(self._ftp.pwd()), posixpath.basename(path))
        return from_wire(self._ftp.pwd())

    def identity(self, folder: str) -> str:
        unique = self._facts_of(folder).get("unique") if self._has_facts else None
        return unique or self.real_path(folder)

    def remove(self, path: str) -> None:
        self._or_absent(path, lambda: self._send("DELE", path))

    def rename(self, old: str, new: str) -> None:
        self._or_absent(old, lambda: self._send("RNFR", old))
        self._send("RNTO", new)

    def make_folder(self, path: str) -> None:
        self._send("MKD", path)

    def open(self, path: str, start: int) -> None:
        command = f"RETR {self._wire_path(path)}"
        self._data = self._or_absent(path, lambda: self._ftp.transfercmd(command, start or None))

    def receive(self, size: int) -> bytes:
        """Up to `size` bytes of the open transfer; fewer only at its end."""
        assert self._data
        parts = []
        while size and (part := self._data.recv(min(size, _STEP_BYTES))):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def finish(self) -> str:
        """Ends the transfer, whether or not all of it was taken, and gives the server's word."""
        assert self._data
        whole = not self._data.recv(1)
        if whole and isinstance(self._data, ssl.SSLSocket):
            with suppress(OSError):
                self._data.unwrap()
        self._data.close()
        self._data = None
        if whole:
            return self._ftp.voidresp()
        # Servers answer a dropped transfer once or twice, so NOOP marks where their answers end.
        with suppress(ftplib.error_perm, ftplib.error_temp):
            self._ftp.getresp()
        self._ftp.putcmd("NOOP")
        while not self._ftp.getmultiline().startswith(("200", "50")):
            pass
        return ""

    def _lines(self, command: str) -> list[str]:
        try:
            self._data = self._ftp.transfercmd(command)
        except (ftplib.error_perm, ftplib.error_temp) as error:
            if "no files" in str(error).lower():  # how some servers list an empty folder
                return []
            raise
        text = self.receive(2**40).decode(errors="surrogateescape")
        if "failed" in (answer := self.finish()):  # how vsftpd lists an unreadable folder
            raise ftplib.error_perm(f"550 {answer[4:]}")
        return [line.removesuffix("\r") for line in text.split("\n") if line]

    def _facts_of(self, path: str) -> dict[str, str]:
        lines = self._send("MLST", path).split("\n")
        return _facts(lines[1].lstrip())[1] if len(lines) > 2 else {}

    def _or_absent(self, path: str, request: Callable[[], T]) -> T:
        """FTP has one answer for missing and forbidden; the folder above tells them apart."""
        try:
            return request()
        except ftplib.error_perm as error:
            folder, name = posixpath.split(posixpath.normpath(posixpath.join(self._home, path)))
            unclear = name and str(error).startswith("550")
            if unclear and name not in {entry.name for entry in self.entries(folder)}:
                raise _AbsentError from None
            raise

    def _send(self, command: str, path: str) -> str:
        return self._ftp.sendcmd(f"{command} {self._wire_path(path)}")

    def _wire_path(self, path: str) -> str:
        return to_wire(posixpath.join(self._home, path) if path else self._home)


class _AbsentError(Exception):
    pass


def _facts(line: str) -> tuple[str, dict[str, str]]:
    facts, _, name = line.partition(" ")
    pairs = (fact.partition("=") for fact in facts.lower().split(";"))
    return posixpath.basename(name), {key: value for key, _, value in pairs}


def _entry(name: str, facts: dict[str, str]) -> Entry:
    size = int(facts["size"]) if facts.get("size", "").isdecimal() else None
    kind = _KINDS.get(facts.get("type", ""), Kind.OTHER)
    return Entry(name, kind, size, _time(facts.get("modify", "")))


def _time(text: str) -> float | None:
    """YYYYMMDDHHMMSS in UTC."""
    try:
        return calendar.timegm((int(text[:4]), *(int(text[n : n + 2]) for n in range(4, 14, 2))))
    except ValueError:
        return None
