"""Encrypts each finished file to the partner's OpenPGP key."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import pgp
from ..child import ChildError
from ..config.credentials import CredentialError
from ..config.output import Encryption
from ..errors import ConfigError, TryLaterError
from .base import Content

_ROOM_FOR_A_LARGER_KEY = 2048
_ARMOR_LINE, _BYTES_IN_ARMOR_LINE = 65, 48


class Encrypted:
    """Keys are read for each file, so that a new one needs no restart."""

    extension = ".pgp"

    def __init__(self, settings: Encryption, limit: int) -> None:
        self._settings = settings
        self._limit = limit
        try:
            self._empty_size = sum(map(len, self._encrypt([])))
        except TryLaterError as error:
            raise ConfigError(str(error)) from None

    def inner_limit(self, limit: int) -> int:
        room = limit - self._empty_size - _ROOM_FOR_A_LARGER_KEY
        room -= room // 1024  # the lengths of partial packets
        return room * _BYTES_IN_ARMOR_LINE // _ARMOR_LINE if self._settings.armor else room

    def wrap(self, content: Content, name: str) -> Content:
        wrapped = Content(self._encrypt(content.chunks), content.records, content.unpacked_size)
        if wrapped.size > self._limit:
            raise TryLaterError(
                "encrypt: the new keys make files larger than maxObjectBytes; restart sftpost"
            )
        return wrapped

    def _encrypt(self, chunks: list[bytes]) -> list[bytes]:
        settings, signer = self._settings, None
        with _blaming("encrypt.publicKey"):
            public_key = settings.public_key.read_bytes()
            pgp.check_public_key(public_key)
        with _blaming("encrypt.passphrase"):
            passphrase = settings.passphrase.read() if settings.passphrase else None
        if settings.sign_with:
            with _blaming("encrypt.signWith"):
                signer = pgp.PrivateKey(settings.sign_with.read_bytes(), passphrase)
                pgp.check_signing_key(signer)
        with _blaming("encrypt"):
            return pgp.encrypt(chunks, public_key, signer, armor=settings.armor)


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except (pgp.PgpError, ChildError, CredentialError) as error:
        raise TryLaterError(f"{setting}: {error}") from None
