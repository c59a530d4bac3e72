"""Replaces the undocumented parts of asyncssh that take most of a download's processor time.

Each class handles only the usual, well-formed input, and leaves all else to asyncssh unchanged.
`fast_sending.speed_up` installs them, and only in the release that they were checked with.
"""

import struct
from collections.abc import Callable
from typing import Any

from asyncssh.constants import MSG_CHANNEL_DATA
from asyncssh.packet import SSHPacket
from asyncssh.sftp import MAX_SFTP_PACKET_LEN
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_LENGTH_BYTES, _TAG_BYTES = 4, 16
_DATA_HEADER = struct.Struct(">BBII")
"""An SSH packet's padding length and type, and then its channel and the length of its data."""
_RESPONSE_HEADER = struct.Struct(">IBI")
"""An SFTP packet's length, type and request id."""


def gcm_cipher(encryption: Any, compression: object) -> AESGCM | None:
    """None unless one direction of a connection uses AES-GCM, and no compression."""
    applies = type(encryption).__name__ == "GCMEncryption" and not compression
    return AESGCM(encryption._cipher._key) if applies else None


class GcmReceiver:
    """Receives one channel's data under AES-GCM (RFC 5647).

    asyncssh copies each packet eight times, and sets the key and the keep-alive timer up anew.
    The nonce and the counters stay in asyncssh's objects.
    """

    def __init__(self, connection: Any, channel: Any) -> None:
        self._connection, self._channel = connection, channel
        self._receive_other: Callable[[], bool] = connection._recv_pkthdr
        self._encryption: object = None
        self._aes: AESGCM | None = None
        self._next_timer_reset = 0.0

    def receive(self) -> bool:
        """Handles the first packet in the buffer. False if it has not arrived whole."""
        connection, channel = self._connection, self._channel
        if connection._recv_encryption is not self._encryption:
            self._encryption = connection._recv_encryption
            self._aes = gcm_cipher(self._encryption, connection._decompressor)
        buffer = connection._inpbuf
        size = int.from_bytes(buffer[:_LENGTH_BYTES])
        changes_keys = connection._kexinit_received or not connection._kex_complete
        if not self._aes or changes_keys or size > connection._max_recv_pktlen:
            return self._receive_other()
        if len(buffer) < (end := _LENGTH_BYTES + size + _TAG_BYTES):
            return False
        cipher = connection._recv_encryption._cipher
        try:
            with memoryview(buffer) as view, view[_LENGTH_BYTES:end] as encrypted:
                packet = self._aes.decrypt(cipher._iv, encrypted, buffer[:_LENGTH_BYTES])
            padding, kind, number, length = _DATA_HEADER.unpack_from(packet)
        except (InvalidTag, struct.error):
            return self._receive_other()
        is_ours = kind == MSG_CHANNEL_DATA and number == channel._recv_chan
        fits = _DATA_HEADER.size + length + padding == size and length <= channel._recv_window
        if not (is_ours and fits and padding and channel._recv_state == "open"):
            return self._receive_other()
        del buffer[:end]
        cipher._update_iv()
        connection._rekey_bytes_recv += size
        connection._rekey_packets_recv += 1
        if (now := connection._loop.time()) >= self._next_timer_reset:
            self._next_timer_reset = now + 0.01
            connection._reset_keepalive_timer()
        channel._accept_data(packet[_DATA_HEADER.size : -padding])
        connection._finish_recv_packet(kind, connection._recv_seq)
        return True


class ResponseParser:
    """Gives each SFTP response to its request at once, without asyncssh's stream and its task.

    Install it while no request is pending. From the first packet that answers no request, it
    passes all data on to that stream, whose reader reports the error.
    """

    def __init__(self, sftp: Any, receive_other: Callable[[bytes, int | None], None]) -> None:
        self._sftp, self._receive_other = sftp, receive_other
        self._parts: list[bytes] = []
        self._missing = _RESPONSE_HEADER.size
        """How many more bytes must arrive before `_parts` is worth parsing."""
        self._has_failed = False

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype is not None or self._has_failed:
            self._receive_other(data, datatype)
            return
        self._parts.append(data)
        self._missing -= len(data)
        if self._missing <= 0:
            self._parse(b"".join(self._parts))

    def _parse(self, data: bytes) -> None:
        start, requests = 0, self._sftp._requests
        while (end := start + _RESPONSE_HEADER.size) <= len(data):
            size, kind, request = _RESPONSE_HEADER.unpack_from(data, start)
            body, end = end, start + _LENGTH_BYTES + size
            if end < body or size > MAX_SFTP_PACKET_LEN or request not in requests:
                self._has_failed = True
                self._receive_other(data[start:], None)
                return
            if end > len(data):
                break
            if not (waiter := requests.pop(request)).cancelled():
                waiter.set_result((kind, SSHPacket(data[body:end])))
            start = end
        self._parts, self._missing = [data[start:]] if start < len(data) else [], end - len(data)
