"""FTP commands on one connection, with workarounds for servers' quirks. Everything here blocks."""

import ftplib
import posixpath
import re
import select
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...units import KIB, MIB
from ..filesystem import DirEntry, EntryType, TruncatedListingError
from ..refusals import RemoteNotFoundError, RemotePermissionError, RemoteUnsupportedError
from . import mlsx
from .connect import FTP_ERRORS, FtpSettings, connect, from_wire, is_ready, new_client, to_wire

T = TypeVar("T")

REFUSALS = (ftplib.error_perm, ftplib.error_temp)
_UNKNOWN_COMMAND = ("500", "502", "504")
_DISK_FULL = "552"
_SESSION_ERRORS = ("42", "43", "52", "53")
SAYS_MISSING = re.compile(r"(no such file or directory|find the \w+ specified)\W*$", re.IGNORECASE)
# Pure-FTPd's code is still 226. The words must start a line, so that an echoed path cannot match.
_SAYS_TRUNCATED = re.compile(
    r"(?im)^(\d{3}[- ])? *(output|results?|(directory )?list(ing)?) (was |is )?truncated\b"
)
_NO_GLOB = re.compile(r"[\w.][\w. ()=+,-]*")
CHUNK_BYTES = MIB
_OVERLAP_BYTES = 4 * KIB
_LISTING_HINT = "The others are not read until the folder holds fewer, or the limit is raised"
_PORTS_HINT = "Check the server, and that its passive ports can be reached"


@dataclass(eq=False)
class Transfer:
    """The progress of a download, which can resume on another connection."""

    offset: int
    end: int
    overlap: bytes = b""
    """The 4 KiB before `offset`. A resumed download rereads them to detect a replaced file."""


class FtpConnection:
    """One FTP control connection. Use its methods through `call`, one thread at a time."""

    def __init__(self, settings: FtpSettings, context: ssl.SSLContext | None) -> None:
        self.closed = False
        self.transfer: Transfer | None = None
        """The download that is open between two calls."""
        self._settings = settings
        self._ftp = new_client(settings, context)
        self._activity = ""
        self._data: socket.socket | None = None
        self._in_call = threading.Lock()
        self._home = "/"
        self._has_mlst = False
        self._accepts_dash_a: bool | None = None

    def open(self) -> None:
        """Connects, logs in, and finds out what the server supports."""
        connect(self._ftp, self._settings)
        self._home = self._find_home()
        with suppress(ftplib.error_perm):
            self._has_mlst = "MLST" in self._ftp.sendcmd("FEAT").upper()
        for option in ("UTF8 ON", "MLST type;size;modify;unique;"):
            with suppress(*REFUSALS):
                self._ftp.sendcmd(f"OPTS {option}")

    def call(self, activity: str, action: Callable[[Self], T], transfer: Transfer | None) -> T:
        """Aborts the open download unless it is `transfer`, and runs `action`.

        Raises only `RemoteError`. `activity`, such as "listing /in", starts its message.
        """
        try:
            with self._in_call:
                self._activity = activity
                if self.closed:
                    raise ConnectionLostError(f"{activity}: the connection was lost")
                if self.transfer not in (None, transfer):
                    self._end_transfer()
                return action(self)
        except (*FTP_ERRORS, ValueError) as error:
            failure = _explain(error, activity)
            self.closed |= isinstance(failure, ConnectionLostError)
            raise failure from None
        finally:
            if self.closed:
                self.close()

    def close(self) -> None:
        """Makes a call in another thread fail now. That thread then frees the sockets."""
        self.closed = True
        for sock in filter(None, (self._data, self._ftp.sock)):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        if self._in_call.acquire(blocking=False):
            self._free_sockets()
            self._in_call.release()

    def was_dropped(self) -> bool:
        """Between calls: whether the server has sent a 421 or hung up. This does not block."""
        if self.transfer or not self._ftp.sock:
            return self.closed
        return is_ready(self._ftp.sock, select.POLLIN)

    def entries(self, folder: str) -> list[DirEntry]:
        entries, reply = self._list(folder)
        if _SAYS_TRUNCATED.search(reply):
            reason = f"the server cut the listing off after {len(entries):,} names. {_LISTING_HINT}"
            raise TruncatedListingError(f"{self._activity}: {reason}", entries)
        return entries

    def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        """Uses LIST, because NLST gives no types and MLSD may give the type of the target."""
        self._enter(folder)
        with suppress(ftplib.error_perm):
            return mlsx.parse_links(self._long_listing())
        # LIST is refused. Enter each name instead: on many servers, PWD then gives the target.
        parent, found = from_wire(self._ftp.pwd()), {}
        for name in names:
            with suppress(ftplib.error_perm, RemoteUnsupportedError):
                self._send("CWD", posixpath.join(folder, name))
                if (real := from_wire(self._ftp.pwd())) != posixpath.join(parent, name):
                    found[name] = real
        return found

    def stat(self, path: str) -> DirEntry:
        name = posixpath.basename(path)
        if self._has_mlst:
            entry = mlsx.to_entry(name, self._detect_missing(path, lambda: self._mlst(path)))
            if entry.type is not EntryType.OTHER:
                return entry
        try:
            size = self._size(path)
        except ftplib.error_perm as error:
            if str(error).startswith(_UNKNOWN_COMMAND):
                raise
            self._enter(path)
            return DirEntry(name, EntryType.FOLDER, None, None)
        return DirEntry(name, EntryType.FILE, size, self._modified(path))

    def real_path(self, path: str) -> str:
        try:
            self._send("CWD", path)
        except ftplib.error_perm:
            self._send("CWD", posixpath.dirname(path))
            return posixpath.join(from_wire(self._ftp.pwd()), posixpath.basename(path))
        return from_wire(self._ftp.pwd())

    def identity(self, folder: str) -> str:
        unique = self._mlst(folder).get("unique") if self._has_mlst else None
        return unique or self.real_path(folder)

    def remove(self, path: str) -> None:
        self._detect_missing(path, lambda: self._send("DELE", path))

    def rename(self, old: str, new: str) -> None:
        self._detect_missing(old, lambda: self._send("RNFR", old))
        self._send("RNTO", new)

    def make_folder(self, path: str) -> None:
        self._send("MKD", path)

    def read(self, path: str, transfer: Transfer) -> bytes:
        """The next bytes. If the file ends early, `transfer.end` is moved there."""
        if not self.transfer:
            self._detect_missing(path, lambda: self._start_transfer(path, transfer))
        wanted = min(CHUNK_BYTES, transfer.end - transfer.offset)
        data = self._receive(wanted)
        transfer.offset += len(data)
        transfer.overlap = data[-_OVERLAP_BYTES:]
        if len(data) < wanted:
            transfer.end = transfer.offset
        if self._data and transfer.offset == transfer.end:
            self._end_transfer()
        return data

    def _find_home(self) -> str:
        return from_wire(self._ftp.pwd()) or "/"

    def _free_sockets(self) -> None:
        if self._data:
            self._data.close()
        self._ftp.close()

    def _enter(self, folder: str) -> None:
        self._detect_missing(folder, lambda: self._send("CWD", folder))

    def _size(self, path: str) -> int:
        return int(self._send("SIZE", path)[4:].partition(" ")[0])

    def _modified(self, path: str) -> float | None:
        with suppress(ftplib.error_perm):
            return mlsx.parse_time(self._send("MDTM", path)[4:])
        return None

    def _start_transfer(self, path: str, transfer: Transfer) -> None:
        command, start = f"RETR {self._wire_path(path)}", transfer.offset - len(transfer.overlap)
        try:
            self._data = self._ftp.transfercmd(command, start or None)
        except REFUSALS as error:
            if not start:
                raise
            if not str(error).startswith(_UNKNOWN_COMMAND):
                self.closed = True  # the server might apply the offset to the next download
                if (self.stat(path).size or 0) > start:
                    raise
            else:  # the server has no REST, so skip to the offset
                self._data = self._ftp.transfercmd(command)
                while start and (skipped := len(self._receive(min(start, CHUNK_BYTES)))):
                    start -= skipped
        self.transfer = transfer
        if self._receive(len(transfer.overlap)) != transfer.overlap:
            self.closed = True
            raise ServerRefusalError(f"{self._activity}: the file changed meanwhile")

    def _receive(self, size: int) -> bytes:
        """Up to `size` bytes of the data connection; fewer only at its end."""
        parts = []
        while size and self._data and (part := self._data.recv(min(size, CHUNK_BYTES))):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _end_transfer(self) -> str:
        """Closes the data connection. Returns the server's reply, or "" if data was left unread."""
        assert self._data
        complete = not self._data.recv(1) and not self.closed
        if complete and isinstance(self._data, ssl.SSLSocket):
            with suppress(OSError):
                self._data.unwrap()
        self._data.close()
        self._data = self.transfer = None
        if complete:
            return self._ftp.voidresp()
        self._skip_replies()
        return ""

    def _skip_replies(self) -> None:
        """An abort gets one reply or two, so this reads up to that of TYPE. NOOP may be denied."""
        with suppress(*REFUSALS):
            self._ftp.getresp()
        self._ftp.putcmd("TYPE I")
        while not self._ftp.getmultiline().startswith("200"):
            pass

    def _list(self, folder: str) -> tuple[list[DirEntry], str]:
        # Enter the folder first: if it is only named, a missing or unreadable one looks empty.
        self._enter(folder)
        if self._has_mlst:
            lines, reply = self._listing("MLSD")
            entries = mlsx.parse_mlsd(lines)
        else:
            lines, reply = self._nlst()
            entries = [mlsx.to_entry(posixpath.basename(line), {}) for line in lines]
        return [entry for entry in entries if entry.name not in ("", ".", "..")], reply

    def _nlst(self) -> tuple[list[str], str]:
        """Tries `-a` first: some servers hide dot files without it, others take it for a name."""
        if self._accepts_dash_a is not False:
            with suppress(*REFUSALS):
                if "." in (names := self._listing("NLST -a"))[0]:
                    self._accepts_dash_a = True
                    return names
        names = self._listing("NLST")
        self._accepts_dash_a = False
        return names

    def _long_listing(self) -> list[str]:
        with suppress(*REFUSALS):
            if self._accepts_dash_a is not False and (lines := self._listing("LIST -a")[0]):
                return lines
        return self._listing("LIST")[0]

    def _listing(self, command: str) -> tuple[list[str], str]:
        """A listing's lines, and the reply that ended it."""
        try:
            self._data = self._ftp.transfercmd(command)
        except REFUSALS as error:
            if "no files" in str(error).lower():  # how some servers list an empty folder
                return [], ""
            raise
        listing = self._receive(2**40)
        if "failed" in (reply := self._end_transfer()):  # how vsftpd lists an unreadable folder
            raise RemotePermissionError(f"{self._activity}: the server answered {reply[:200]!r}")
        return mlsx.split_lines(listing), reply

    def _mlst(self, path: str) -> mlsx.Facts:
        lines = self._send("MLST", path).split("\n")
        return mlsx.parse_facts(lines[1].lstrip())[1] if len(lines) > 2 else {}

    def _detect_missing(self, path: str, request: Callable[[], T]) -> T:
        """Runs `request`, and reports a 550 as "file not found" if `path` is missing.

        550 also means "forbidden", so the reply's text or the parent's listing decides.
        """
        try:
            return request()
        except ftplib.error_perm as error:
            folder, name = self._split(path)
            if not name or not str(error).startswith("550"):
                raise
            if SAYS_MISSING.search(str(error)) or not self._is_listed(folder, name):
                raise RemoteNotFoundError(f"{self._activity}: file not found") from None
            raise

    def _is_listed(self, folder: str, name: str) -> bool:
        if self._accepts_dash_a and _NO_GLOB.fullmatch(name):  # avoids a full listing
            self._enter(folder)
            return bool(self._listing(f"NLST -a {to_wire(name)}")[0])
        return any(entry.name == name for entry in self._list(folder)[0])

    def _split(self, path: str) -> tuple[str, str]:
        return posixpath.split(posixpath.normpath(posixpath.join(self._home, path)))

    def _send(self, command: str, path: str) -> str:
        return self._ftp.sendcmd(f"{command} {self._wire_path(path)}")

    def _wire_path(self, path: str) -> str:
        if "\r" in path or "\n" in path:
            reason = "FTP cannot name a file that has a line break"
            raise RemoteUnsupportedError(f"{self._activity}: {reason}")
        return to_wire(posixpath.join(self._home, path) if path else self._home)


def _explain(error: Exception, activity: str) -> RemoteError:
    if isinstance(error, TimeoutError):
        return ConnectionLostError(f"{activity}: no answer in time. {_PORTS_HINT}", Cause.STALL)
    if isinstance(error, ConnectionRefusedError):
        return ConnectionLostError(f"{activity}: no data connection. {_PORTS_HINT}")
    if not isinstance(error, ftplib.Error):
        return ConnectionLostError(f"{activity}: the connection was lost")
    reply = str(error)
    message = f"{activity}: the server answered {from_wire(reply)[:200]!r}"
    if not isinstance(error, REFUSALS) or reply.startswith(_SESSION_ERRORS):
        return ConnectionLostError(message)
    if reply.startswith(_UNKNOWN_COMMAND):
        return RemoteUnsupportedError(message)
    is_forbidden = reply.startswith("5") and not reply.startswith(_DISK_FULL)
    return RemotePermissionError(message) if is_forbidden else ServerRefusalError(message)
