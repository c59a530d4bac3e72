"""The FTP commands that a destination needs, on one connection. Everything here blocks.

Over FTP, a file ends where its data connection ends, so a server cannot tell a cut upload from a
whole one. An unfinished upload therefore ends in a TCP reset, and a finished one is checked.
"""

import ftplib
import posixpath
import re
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Literal, TypeVar

from ... import paths
from ...errors import Cause, ServerRefusalError
from ...units import KIB
from ..filesystem import DirEntry, EntryType, TruncatedListingError
from ..refusals import (
    RemoteExistsError,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
)
from . import mlsx
from .connect import is_ready
from .connection import REFUSALS, SAYS_MISSING, FtpConnection

T = TypeVar("T")

_SAYS_EXISTS = re.compile(r"(file|already) exists\W*$", re.IGNORECASE)
_SAYS_NO_FILE = "550 Could not get file size."
"""vsftpd's reply to SIZE for a missing file, a folder, and anything in a forbidden folder."""
_POLL_SECS = 0.1
_EARLY_REPLY_SECS = 0.05
_SEND_BYTES = 64 * KIB
_UNSENT_BYTES = 128 * KIB
"""The system would queue megabytes, and waiting for a slow server would look like a stall."""


class UploadConnection(FtpConnection):
    """Adds uploads, and is stricter about "not found", which the uploader takes as evidence."""

    _upload: socket.socket | None = None
    """Not `_data`, which `close` shuts down: the server would take that for the file's end."""
    _sent = 0
    _sees_sizes = False
    _open_secs = 0.0

    def start_upload(self, path: str, *, exclusive: bool) -> None:
        if exclusive and self._look_up(path):  # FTP has no exclusive open
            raise RemoteExistsError(f"{self._activity}: it exists")
        started = time.monotonic()
        self._upload = self._make(path, lambda wire: self._ftp.transfercmd(f"STOR {wire}"))
        self._sent, self._open_secs = 0, time.monotonic() - started
        # With this, closing the socket sends a reset, even if the process is killed.
        self._upload.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._upload.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):  # some sandboxed kernels lack it
            self._upload.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._upload.settimeout(_POLL_SECS)

    def write(self, block: bytes) -> None:
        assert self._upload
        rest = memoryview(block)
        try:
            while rest:
                rest = rest[self._wait_for(partial(self._upload.send, rest[:_SEND_BYTES])) :]
        except (ConnectionError, ssl.SSLError):
            self._reset_upload()
            self._read_final_reply()  # it may give the cause, such as a full disk
            raise self._cut_error() from None
        self._sent += len(block)

    def finish_upload(self, path: str) -> bool:
        """Ends the file, and raises if it was cut. False if the partner has taken it already.

        If the size cannot be seen, it is enough that the server confirms the file and closes the
        data connection without a reset, and does neither before we end the file.
        """
        assert self._upload
        try:
            was_open = self._send_end(self._upload)
            self._read_final_reply()
            entry = self._look_up(path)
            self._sees_sizes = bool(entry and entry.size is not None)
            if not entry or entry.size is None:
                if not (was_open and self._ends_cleanly(self._upload)):
                    raise self._cut_error()
            elif entry.size != self._sent:
                reason = f"the server stored {entry.size:,} of {self._sent:,} bytes"
                raise ServerRefusalError(f"{self._activity}: {reason}")
            return entry is not False
        finally:
            self._reset_upload()

    def abort_upload(self) -> None:
        """Sends ABOR before the reset, as some servers take even a reset for the file's end."""
        assert self._ftp.sock
        self._ftp.putcmd("ABOR")
        is_ready(self._ftp.sock, select.POLLIN, _POLL_SECS)
        self._reset_upload()
        self._skip_replies()

    def set_mode(self, path: str, mode: int) -> None:
        self._send(f"SITE CHMOD {mode:03o}", path)

    def rename(self, old: str, new: str) -> None:
        self._wire_path(new)  # fails now, as after RNFR ProFTPD takes nothing but RNTO
        self._detect_missing(old, lambda: self._send("RNFR", old))
        self._make(new, lambda wire: self._ftp.voidcmd(f"RNTO {wire}"))

    def make_folder(self, path: str) -> None:
        self._make(path, lambda wire: self._ftp.voidcmd(f"MKD {wire}"))

    def remove_folder(self, path: str) -> None:
        self._send("RMD", path)

    def keep_alive(self) -> None:
        self._reply_to("NOOP")

    def stat(self, path: str) -> DirEntry:
        try:
            entry = self._examine(path)
        except REFUSALS as error:
            if not (_is_refusal(error) and self._shows_by_refusals(path)):
                raise
            return DirEntry(posixpath.basename(path), EntryType.OTHER, None, None)
        if entry.type is EntryType.FILE and entry.modified is None:
            return replace(entry, modified=self._modified(path))
        return entry

    def typed_entries(self, folder: str) -> list[DirEntry]:
        """Adds what LIST shows: NLST gives no types, and MLSD may show a link as a folder."""
        entries, listed = self.entries(folder), {}
        if any(entry.type is not EntryType.FILE for entry in entries):
            with _unless_refused():
                listed = mlsx.parse_list(self._long_listing())
        if self._has_mlst:
            listed = {name: entry for name, entry in listed.items() if entry.is_link}
        return [listed.get(entry.name, entry) for entry in entries]

    def _wait_for(self, call: Callable[[], T]) -> T:
        """Repeats a call on the data connection until it works, stalls, or `close` is called."""
        deadline = time.monotonic() + self._settings.stall_after_secs
        while not self.closed:
            try:
                return call()
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
        raise EOFError

    def _send_end(self, upload: socket.socket) -> bool:
        """Sends TLS's close_notify and TCP's FIN. False if the server had seen an end before."""
        assert self._ftp.sock
        # Opening took two round trips or more, so a reply to an earlier end arrives in that time.
        seconds = 0 if self._sees_sizes else max(_EARLY_REPLY_SECS, self._open_secs)
        ended_early = is_ready(self._ftp.sock, select.POLLIN, seconds)
        try:
            if isinstance(upload, ssl.SSLSocket):
                self._wait_for(lambda: _send_close_notify(upload))
            else:
                ended_early |= is_ready(upload, select.POLLIN)
            upload.shutdown(socket.SHUT_WR)
        except TimeoutError:
            raise
        except OSError:
            return False
        return not ended_early

    def _ends_cleanly(self, upload: socket.socket) -> bool:
        with suppress(ConnectionError):
            while self._wait_for(lambda: upload.recv(_SEND_BYTES)):
                pass
            return not upload.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return False

    def _read_final_reply(self) -> None:
        try:
            self._ftp.voidresp()
        except ftplib.error_temp as error:
            if str(error).startswith(("425", "426")):
                raise self._cut_error() from None
            raise

    def _cut_error(self) -> ServerRefusalError:
        """A refusal, as the outcome is known, and other uploads need not end."""
        return ServerRefusalError(f"{self._activity}: the data connection broke", Cause.CONNECTION)

    def _not_found(self) -> RemoteNotFoundError:
        return RemoteNotFoundError(f"{self._activity}: file not found")

    def _reset_upload(self) -> None:
        if self._upload:
            self._upload.close()

    def _free_sockets(self) -> None:
        self._reset_upload()
        super()._free_sockets()

    def _look_up(self, path: str) -> DirEntry | Literal[False] | None:
        """False if there is no such file, and None if the server refuses to say."""
        try:
            with _unless_refused():
                return self._examine(path)
        except RemoteNotFoundError:
            return False
        return None

    def _examine(self, path: str) -> DirEntry:
        """Tries SIZE, MLST, CWD and the folder's listing, until one of them gives an answer."""
        folder, name = self._split(path)
        try:
            return DirEntry(name, EntryType.FILE, self._size(path), None)
        except REFUSALS as error:
            if not _is_refusal(error):
                raise
            refusal = error
        if SAYS_MISSING.search(str(refusal)):
            raise self._not_found()
        if self._has_mlst:
            with _unless_refused():
                return mlsx.to_entry(name, self._if_named_missing(lambda: self._mlst(path)))
        with _unless_refused():
            self._send("CWD", path)
            return DirEntry(name, EntryType.FOLDER, None, None)
        if name and str(refusal) == _SAYS_NO_FILE:
            self._enter(folder)
            raise self._not_found()
        if name:
            with _unless_refused():
                if found := [entry for entry in self.typed_entries(folder) if entry.name == name]:
                    return found[0]
                if self._has_mlst or self._accepts_dash_a or not name.startswith("."):
                    raise self._not_found()  # else the listing may have left it out as hidden
        raise refusal

    def _shows_by_refusals(self, path: str) -> bool:
        """For an account that may not look: whether `path` gets other replies than an unused name.

        RNTO replaces a file on most servers, so nothing else protects one that has the name.
        """
        unused = posixpath.join(posixpath.dirname(path), paths.random_id())
        if SAYS_MISSING.search(self._reply_to("SIZE", unused)):
            return not SAYS_MISSING.search(self._reply_to("SIZE", path))
        exists = all(self._reply_to("RNFR", p)[0] == c for p, c in ((unused, "5"), (path, "3")))
        self._reply_to("NOOP")  # some servers refuse the next command unless it is RNTO
        return exists

    def _reply_to(self, command: str, path: str | None = None) -> str:
        try:
            return self._ftp.sendcmd(command) if path is None else self._send(command, path)
        except REFUSALS as error:
            if not _is_refusal(error):
                raise
            return str(error)

    def _if_named_missing(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except ftplib.error_perm as error:
            if SAYS_MISSING.search(str(error)):
                raise self._not_found() from None
            raise

    def _enter(self, folder: str) -> None:
        """Ignores the reply's text: ProFTPD says "No such file" for a forbidden folder too."""
        try:
            self._send("CWD", folder)
        except ftplib.error_perm:
            if self._look_up(folder) is False:
                raise self._not_found() from None
            raise

    def _is_listed(self, folder: str, name: str) -> bool:
        return self._look_up(posixpath.join(folder, name)) is not False

    def _make(self, path: str, request: Callable[[str], T]) -> T:
        """Runs a request that makes `path`. If its folder is missing, that is "file not found"."""
        try:
            return self._if_named_missing(lambda: request(self._wire_path(path)))
        except ftplib.error_perm as error:
            if _SAYS_EXISTS.search(str(error)):
                raise RemoteExistsError(f"{self._activity}: it exists") from None
            folder = self._split(path)[0]
            with suppress(RemotePermissionError):
                if self._reply_to("CWD", folder).startswith("2"):
                    raise
            entry = self._look_up(folder)
            if entry is False or (entry and entry.type is EntryType.FILE):
                raise self._not_found() from None
            raise

    def _find_home(self) -> str:
        with _unless_refused():
            return super()._find_home()
        return "."

    def _send(self, command: str, path: str) -> str:
        if command == "CWD" and self._home == ".":  # there would be no way back
            raise RemotePermissionError(f"{self._activity}: the server forbids PWD")
        return super()._send(command, path)

    def _wire_path(self, path: str) -> str:
        if not {"\0", "\xff"}.isdisjoint(wire := super()._wire_path(path)):
            reason = "servers read the bytes 0x00 and 0xFF in a name as Telnet codes"
            raise RemoteUnsupportedError(f"{self._activity}: {reason}")
        return wire


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Ends the block at a refusal. "File not found" and a lost connection are still raised."""
    try:
        yield
    except (RemotePermissionError, TruncatedListingError):
        pass
    except REFUSALS as error:
        if not _is_refusal(error):
            raise


def _is_refusal(error: ftplib.Error) -> bool:
    """Some servers reply 450 for a missing file, or for a forbidden listing."""
    return str(error).startswith(("5", "450"))


def _send_close_notify(upload: ssl.SSLSocket) -> None:
    """Does not wait for the server's own, which some servers never send."""
    upload.setblocking(False)
    try:
        upload.unwrap()
    except ssl.SSLWantWriteError:
        is_ready(upload, select.POLLOUT, _POLL_SECS)
        raise TimeoutError from None
    except (ssl.SSLWantReadError, ssl.SSLEOFError):
        pass
    finally:
        upload.settimeout(_POLL_SECS)
