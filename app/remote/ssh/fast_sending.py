"""Replaces the undocumented parts of asyncssh that take most of an upload's processor time.

It applies only to the release that tests/unit/remote/test_asyncssh_internals.py has checked. With
any other, asyncssh's own code runs, which gives the same result more slowly.
"""

import asyncio
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import asyncssh
from asyncssh.constants import MSG_CHANNEL_DATA
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ...units import KIB
from .fast_receiving import GcmReceiver, ResponseParser, gcm_cipher

CHECKED_RELEASE = "2.26."
_LARGE_REQUEST_BYTES = 32 * KIB
_BLOCK_BYTES, _MIN_PADDING = 16, 4


def speed_up(connection: asyncssh.SSHClientConnection, client: asyncssh.SFTPClient) -> None:
    if not asyncssh.__version__.startswith(CHECKED_RELEASE):
        return
    inner: Any = connection
    sftp: Any = client._handler
    channel = sftp._writer.channel
    for logger in (inner, channel, sftp):  # it formats a message for each packet, even if unused
        logger.log_sent_packet = logger.log_received_packet = lambda *_: None
    channel.write = _RequestJoiner(channel.write).write
    inner._send_packet = _GcmSender(inner, inner._send_packet).send
    sftp.logger.debug1 = channel.logger.debug2 = lambda *_: None
    stream = channel._session
    stream.data_received = ResponseParser(sftp, stream.data_received).data_received
    # It takes over when asyncssh has finished the next packet.
    inner._recv_pkthdr = GcmReceiver(inner, channel).receive


class _RequestJoiner:
    """Puts the small SFTP requests of one iteration of the event loop into one SSH packet."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._pending: list[bytes] = []

    def write(self, data: bytes, _datatype: None = None) -> None:
        if len(data) >= _LARGE_REQUEST_BYTES:
            self._flush()
            self._write(data)
            return
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(data)

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            with suppress(BrokenPipeError):  # the closed channel fails the requests itself
                self._write(b"".join(pending))


class _GcmSender:
    """Sends channel data under AES-GCM (RFC 5647), and leaves all other packets to asyncssh.

    asyncssh copies each packet five times, sets the key up anew, and sends an empty packet before
    it, which only CBC ciphers need. The nonce and the counters stay in asyncssh's objects.
    """

    def __init__(self, connection: Any, send_other: Callable[..., None]) -> None:
        self._connection = connection
        self._send_other = send_other
        self._encryption: object = None
        self._aes: AESGCM | None = None
        self._padding = b""

    def send(self, kind: int, parts: Sequence[bytes], handler: object = None) -> None:
        connection = self._connection
        if connection._send_encryption is not self._encryption:
            self._use_new_key()
        if kind != MSG_CHANNEL_DATA or self._aes is None:
            self._send_other(kind, parts, handler)
            return
        size = 2 + sum(map(len, parts))
        padding = _MIN_PADDING + -(size + _MIN_PADDING) % _BLOCK_BYTES
        packet = b"".join([bytes((padding, kind)), *parts, self._padding[:padding]])
        length, cipher = struct.pack(">I", len(packet)), connection._send_encryption._cipher
        encrypted = self._aes.encrypt(cipher._iv, packet, length)
        cipher._update_iv()
        connection._send(length)
        connection._send(encrypted)
        connection._send_seq = (connection._send_seq + 1) & 0xFFFFFFFF
        connection._rekey_bytes_sent += len(packet)
        connection._rekey_packets_sent += 1

    def _use_new_key(self) -> None:
        connection = self._connection
        self._encryption = connection._send_encryption
        self._aes = gcm_cipher(self._encryption, connection._compressor)
        self._padding = os.urandom(_MIN_PADDING + _BLOCK_BYTES)
