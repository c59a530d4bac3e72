"""One signed-in FTP connection. Everything here blocks, and `call` raises only `RemoteError`."""

import ftplib
import posixpath
import re
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ..base import (
    DirEntry,
    EntryType,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
    TruncatedListingError,
)
from .connect import FAULTS, from_wire, lost, to_wire
from .mlsx import (
    Facts,
    children_in,
    entry_of,
    facts_in,
    lines_of,
    links_in,
    says_truncated,
    time_in,
)

T = TypeVar("T")

_REFUSALS = (ftplib.error_perm, ftplib.error_temp)
_UNKNOWN_COMMAND = ("500", "502", "504")
_ABOUT_THE_SESSION = ("42", "43", "52", "53")
_SAYS_MISSING = re.compile(r"(no such file or directory|find the \w+ specified)\W*$", re.IGNORECASE)
_NO_GLOB = re.compile(r"[\w.][\w. ()=+,-]*")
_STEP_BYTES = 2**20
_OVERLAP_BYTES = 2**12
_FEWER_FILES = "The others are not read until the folder holds fewer, or the limit is raised"
_PASSIVE_PORTS = "Check the server, and that its passive ports can be reached"


@dataclass(eq=False)
class Transfer:
    """A download, which may go on over another connection."""

    at: int
    end: int
    last: bytes = b""
    """The bytes before `at`. If it is opened again, they show that it is still the same file."""


class FtpConnection:
    def __init__(self, ftp: ftplib.FTP) -> None:
        self.closed = False
        self.transfer: Transfer | None = None
        """The download that is open between two calls."""
        self._ftp = ftp
        self._data: socket.socket | None = None
        self._calling = threading.Lock()
        self._home = "/"
        self._has_facts = False
        self._takes_options: bool | None = None

    def greet(self, _: str) -> None:
        self._home = from_wire(self._ftp.pwd()) or "/"
        with suppress(ftplib.error_perm):
            self._has_facts = "MLST" in self._ftp.sendcmd("FEAT").upper()
        for option in ("UTF8 ON", "MLST type;size;modify;unique;"):
            with suppress(*_REFUSALS):
                self._ftp.sendcmd(f"OPTS {option}")

    def call(
        self,
        doing: str,
        path: str,
        action: Callable[["FtpConnection", str], T],
        transfer: Transfer | None = None,
    ) -> T:
        """Breaks off an open download, unless it is `transfer`."""
        doing = f"{doing} {path or '.'}"
        try:
            with self._calling:
                if self.closed:
                    raise lost(doing)
                if self.transfer not in (None, transfer):
                    self._finish()
                return action(self, path)
        except _PathError as error:
            raise error.kind(f"{doing}: {error}") from None
        except (*FAULTS, ValueError) as error:
            failure = _explain(error, doing)
            self.closed |= isinstance(failure, ConnectionLostError)
            raise failure from None
        finally:
            if self.closed:
                self.close()

    def close(self) -> None:
        """Makes a call in another thread fail now. That thread then frees the sockets."""
        self.closed = True
        for held in filter(None, (self._data, self._ftp.sock)):
            with suppress(OSError):
                socket.socket.shutdown(held, socket.SHUT_RDWR)
        if self._calling.acquire(blocking=False):
            if self._data:
                self._data.close()
            self._ftp.close()
            self._calling.release()

    def entries(self, folder: str) -> list[DirEntry]:
        entries, reply = self._listed(folder)
        if says_truncated(reply):
            reason = f"the server cut the listing off after {len(entries):,} names. {_FEWER_FILES}"
            raise _PathError(reason, partial(TruncatedListingError, entries=entries))
        return entries

    def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        """Only LIST shows links: NLST has no types, and MLSD may give the target's."""
        self._or_absent(folder, lambda: self._send("CWD", folder))
        with suppress(*_REFUSALS):
            if self._takes_options is not False and (lines := self._lines("LIST -a")[0]):
                return links_in(lines)
        with suppress(ftplib.error_perm):
            return links_in(self._lines("LIST")[0])
        # Without LIST, a link to a folder still shows on servers whose PWD resolves it.
        parent, found = from_wire(self._ftp.pwd()), {}
        for name in names:
            with suppress(ftplib.error_perm, _PathError):
                self._send("CWD", posixpath.join(folder, name))
                if (real := from_wire(self._ftp.pwd())) != posixpath.join(parent, name):
                    found[name] = real
        return found

    def stat(self, path: str) -> DirEntry:
        name = posixpath.basename(path)
        if self._has_facts:
            entry = entry_of(name, self._or_absent(path, lambda: self._facts_of(path)))
            if entry.type is not EntryType.OTHER:
                return entry
        try:
            size = int(self._send("SIZE", path)[4:].partition(" ")[0])
        except ftplib.error_perm as error:
            if str(error).startswith(_UNKNOWN_COMMAND):
                raise
            self._or_absent(path, lambda: self._send("CWD", path))
            return DirEntry(name, EntryType.FOLDER, None, None)
        try:
            return DirEntry(name, EntryType.FILE, size, time_in(self._send("MDTM", path)[4:]))
        except ftplib.error_perm:
            return DirEntry(name, EntryType.FILE, size, None)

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

    def read(self, path: str, transfer: Transfer) -> bytes:
        """The next bytes. If the file ends early, `transfer.end` is moved there."""
        if not self.transfer:
            self._or_absent(path, lambda: self._open(path, transfer))
        wanted = min(_STEP_BYTES, transfer.end - transfer.at)
        data = self._receive(wanted)
        transfer.at += len(data)
        transfer.last = data[-_OVERLAP_BYTES:]
        if len(data) < wanted:
            transfer.end = transfer.at
        if self._data and transfer.at == transfer.end:
            self._finish()
        return data

    def _open(self, path: str, transfer: Transfer) -> None:
        command, start = f"RETR {self._wire_path(path)}", transfer.at - len(transfer.last)
        try:
            self._data = self._ftp.transfercmd(command, start or None)
        except _REFUSALS as error:
            if not start:
                raise
            if not str(error).startswith(_UNKNOWN_COMMAND):
                self.closed = True  # the server might apply the offset to the next download
                if (self.stat(path).size or 0) > start:
                    raise
            else:  # it has no REST
                self._data = self._ftp.transfercmd(command)
                while start and (passed := len(self._receive(min(start, _STEP_BYTES)))):
                    start -= passed
        self.transfer = transfer
        if self._receive(len(transfer.last)) != transfer.last:
            self.closed = True
            raise _PathError("the file changed meanwhile", _passing)

    def _receive(self, size: int) -> bytes:
        """Up to `size` bytes of the data connection; fewer only at its end."""
        parts = []
        while size and self._data and (part := self._data.recv(min(size, _STEP_BYTES))):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _finish(self) -> str:
        """Ends the transfer, whether or not all of it was taken, and gives the server's word."""
        assert self._data
        whole = not self._data.recv(1)
        if whole and isinstance(self._data, ssl.SSLSocket):
            with suppress(OSError):
                self._data.unwrap()
        self._data.close()
        self._data = self.transfer = None
        if whole:
            return self._ftp.voidresp()
        # Servers answer a dropped transfer once or twice, so NOOP marks where their answers end.
        with suppress(*_REFUSALS):
            self._ftp.getresp()
        self._ftp.putcmd("NOOP")
        while not self._ftp.getmultiline().startswith(("200", "50")):
            pass
        return ""

    def _listed(self, folder: str) -> tuple[list[DirEntry], str]:
        # Listed by name, a missing or unreadable folder would look empty.
        self._or_absent(folder, lambda: self._send("CWD", folder))
        lines, reply = self._lines("MLSD") if self._has_facts else self._names()
        if self._has_facts:
            entries = children_in(lines)
        else:
            entries = [
                DirEntry(posixpath.basename(line), EntryType.OTHER, None, None) for line in lines
            ]
        return [entry for entry in entries if entry.name not in ("", ".", "..")], reply

    def _names(self) -> tuple[list[str], str]:
        """Some servers hide dot files unless given -a; others take that for a name."""
        if self._takes_options is not False:
            with suppress(*_REFUSALS):
                if "." in (names := self._lines("NLST -a"))[0]:
                    self._takes_options = True
                    return names
        names = self._lines("NLST")
        self._takes_options = False
        return names

    def _lines(self, command: str) -> tuple[list[str], str]:
        """A listing's lines, and the reply that ended it."""
        try:
            self._data = self._ftp.transfercmd(command)
        except _REFUSALS as error:
            if "no files" in str(error).lower():  # how some servers list an empty folder
                return [], ""
            raise
        listing = self._receive(2**40)
        if "failed" in (answer := self._finish()):  # how vsftpd lists an unreadable folder
            raise _PathError(f"the server answered {answer[:200]!r}", RemotePermissionError)
        return lines_of(listing), answer

    def _facts_of(self, path: str) -> Facts:
        lines = self._send("MLST", path).split("\n")
        return facts_in(lines[1].lstrip())[1] if len(lines) > 2 else {}

    def _or_absent(self, path: str, request: Callable[[], T]) -> T:
        """FTP has one code for missing and forbidden; its words or the folder tell them apart."""
        try:
            return request()
        except ftplib.error_perm as error:
            folder, name = posixpath.split(posixpath.normpath(posixpath.join(self._home, path)))
            if not name or not str(error).startswith("550"):
                raise
            if _SAYS_MISSING.search(str(error)) or not self._holds(folder, name):
                raise _PathError("file not found", RemoteNotFoundError) from None
            raise

    def _holds(self, folder: str, name: str) -> bool:
        if self._takes_options and _NO_GLOB.fullmatch(name):  # spares us a large listing
            self._or_absent(folder, lambda: self._send("CWD", folder))
            return bool(self._lines(f"NLST -a {to_wire(name)}")[0])
        return any(entry.name == name for entry in self._listed(folder)[0])

    def _send(self, command: str, path: str) -> str:
        return self._ftp.sendcmd(f"{command} {self._wire_path(path)}")

    def _wire_path(self, path: str) -> str:
        if "\r" in path or "\n" in path:
            raise _PathError("FTP cannot name a file that has a line break", RemoteUnsupportedError)
        return to_wire(posixpath.join(self._home, path) if path else self._home)


class _PathError(Exception):
    """Becomes a `kind` once `call` has said what was being done."""

    def __init__(self, reason: str, kind: Callable[[str], RemoteError]) -> None:
        super().__init__(reason)
        self.kind = kind


def _passing(message: str) -> RemoteError:
    return ServerRefusalError(message, Cause.SERVER)


def _explain(error: Exception, doing: str) -> RemoteError:
    if isinstance(error, TimeoutError):
        return ConnectionLostError(f"{doing}: no answer in time. {_PASSIVE_PORTS}", Cause.STALL)
    if isinstance(error, ConnectionRefusedError):
        return ConnectionLostError(
            f"{doing}: no data connection. {_PASSIVE_PORTS}", Cause.CONNECTION
        )
    if not isinstance(error, ftplib.Error):
        return lost(doing)
    reply = str(error)
    answer = f"{doing}: the server answered {from_wire(reply)[:200]!r}"
    if not isinstance(error, _REFUSALS) or reply.startswith(_ABOUT_THE_SESSION):
        return ConnectionLostError(answer, Cause.CONNECTION)
    if reply.startswith(_UNKNOWN_COMMAND):
        return RemoteUnsupportedError(answer)
    return RemotePermissionError(answer) if reply.startswith("5") else _passing(answer)
