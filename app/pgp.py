"""OpenPGP: encrypting files for a partner, and decrypting theirs.

pysequoia holds the GIL while it works, about 30 ms for each megabyte, which would freeze the
event loop. So files are encrypted and decrypted in child processes.
Keys and data reach them through a pipe, and no plain text is written to disk while encrypting.
"""

import threading
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import pysequoia
from pysequoia.packet import Packet, PacketPile, SignatureType, Tag

from .errors import SftpostError
from .subprocess_job import Worker, output_of
from .units import KIB, MIB

T = TypeVar("T")

SMALL_FILE_BYTES = 512 * KIB
"""Files up to this size share one child process. Each larger one streams through its own."""
_CHUNK_BYTES = MIB
_NEVER = datetime.max.replace(tzinfo=UTC)
_SIGNER_SECS = 3600
STALL_SECS = 120
_ARMOR_START = b"-----BEGIN PGP MESSAGE-----"
_NEW_KEY_HINT = (
    "ask the partner for a current Curve25519 key, or RSA of 2048 bits or more (ElGamal and "
    "Brainpool are not supported)"
)

_worker = Worker(STALL_SECS)


class PgpError(SftpostError):
    """A key or a message cannot be used. For a key, the text is to follow the setting's name."""


@dataclass(frozen=True)
class PrivateKey:
    """A secret key, armored or binary, and its passphrase."""

    data: bytes = field(repr=False)
    passphrase: str | None = field(default=None, repr=False)


def check_public_key(public_key: bytes) -> None:
    """Raises unless files can be encrypted, now, to each of the keys in `public_key`."""
    for certificate, expiry in _recipients(public_key):
        if expiry <= datetime.now(UTC):
            expired = f"the key {certificate.fingerprint.upper()} expired on {expiry:%Y-%m-%d}"
            raise PgpError(f"{expired}; ask the partner for a current one")


def check_signing_key(key: PrivateKey) -> None:
    _signer(key)


def check_decryption_key(key: PrivateKey) -> None:
    next(_decryptors(key))


def check_verification_key(public_key: bytes) -> None:
    """An expired key passes, as what it signed before it expired is still good."""
    for certificate in _certificates(public_key):
        _expiry(certificate)


def encrypt(
    chunks: Sequence[bytes],
    public_key: bytes,
    signer: PrivateKey | None,
    abandoned: threading.Event,
    *,
    armor: bool,
) -> list[bytes]:
    """Encrypts in a child process. Blocks until done or `abandoned`, so call it in a thread."""
    if sum(map(len, chunks)) > SMALL_FILE_BYTES:
        return list(encrypt_stream(chunks, public_key, signer, abandoned, STALL_SECS, armor=armor))
    check_public_key(public_key)
    job = partial(encrypt_in_process, b"".join(chunks), public_key, signer, armor=armor)
    return [_worker.run(job, abandoned)]


def encrypt_stream(
    chunks: Iterable[bytes],
    public_key: bytes,
    signer: PrivateKey | None,
    abandoned: threading.Event,
    stall_secs: float,
    *,
    armor: bool,
) -> Generator[bytes, None, None]:
    """Like `encrypt`, in a child process of its own. Another thread iterates over `chunks`."""
    check_public_key(public_key)
    job = partial(_encrypt, public_key, signer, armor)
    return output_of(job, PgpError, stall_secs=stall_secs, abandoned=abandoned, chunks=chunks)


def encrypt_in_process(
    data: bytes, public_key: bytes, signer: PrivateKey | None, *, armor: bool
) -> bytes:
    """Holds the GIL until it is done."""
    with _as_pgp_error("could not encrypt"):
        return pysequoia.encrypt(data, *_recipients_and_signer(public_key, signer), armor=armor)


def decrypt_file(
    source: Path,
    target: Path,
    key: PrivateKey,
    abandoned: threading.Event | None = None,
    signed_by: bytes | None = None,
) -> None:
    """Decrypts in a child process, and removes `target` on failure.

    It fails without a good signature by one of the public keys in `signed_by`, if that is given.
    Blocks until done or `abandoned`, so call it in a thread.
    """
    job = partial(_decrypt, str(source), key, signed_by)
    output = output_of(job, PgpError, stall_secs=STALL_SECS, abandoned=abandoned)
    try:
        with closing(output), target.open("wb") as file:
            file.writelines(output)
    except BaseException:
        target.unlink(missing_ok=True)
        raise


@contextmanager
def _as_pgp_error(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise PgpError(f"{what}: {reason}") from None


def _recipients_and_signer(public_key: bytes, signer: PrivateKey | None) -> tuple[list[Any], Any]:
    recipients = [certificate for certificate, _ in _recipients(public_key)]
    try:
        return recipients, signer and _signer(signer)
    except PgpError as error:
        raise PgpError(f"signWith {error}") from None


@lru_cache(maxsize=64)
def _recipients(public_key: bytes) -> list[tuple[pysequoia.Cert, datetime]]:
    return [(certificate, _usable_until(certificate)) for certificate in _certificates(public_key)]


def _certificates(public_key: bytes) -> list[pysequoia.Cert]:
    with suppress(RuntimeError):
        if certificates := pysequoia.Cert.split_bytes(public_key.removeprefix(BOM_UTF8)):
            return certificates
    raise PgpError("is not an OpenPGP public key; `gpg --export --armor NAME` writes one")


def _expiry(certificate: pysequoia.Cert) -> datetime:
    """When the primary key expires. Raises if it is revoked or too weak."""
    name = f"the key {certificate.fingerprint.upper()}"
    try:
        expiry = certificate.expiration or _NEVER
    except RuntimeError as error:
        reason = "is self-signed with SHA-1" if "SHA1" in str(error) else "is too weak or not valid"
        raise PgpError(f"{name} {reason}; {_NEW_KEY_HINT}") from None
    if certificate.is_revoked:
        raise PgpError(f"{name} is revoked; ask the partner for a current one")
    return expiry


def _usable_until(certificate: pysequoia.Cert) -> datetime:
    """When the key expires. We check, as pysequoia encrypts to expired and revoked keys."""
    name, expiry = f"the key {certificate.fingerprint.upper()}", _expiry(certificate)
    try:
        sample = pysequoia.encrypt(b"", [certificate], armor=False)
    except RuntimeError:
        raise PgpError(f"{name} has no usable encryption subkey; {_NEW_KEY_HINT}") from None
    addressed = b"".join(p.body for p in PacketPile.from_bytes(sample) if p.tag == Tag.PKESK)
    expiries = [end for key_id, end in _subkey_expiries(certificate).items() if key_id in addressed]
    return min(expiry, max(expiries, default=_NEVER))


def _subkey_expiries(certificate: pysequoia.Cert) -> dict[bytes, datetime]:
    """When each subkey expires, by its newest binding."""
    bindings = []
    for packet in PacketPile.from_bytes(bytes(certificate)):
        if packet.tag in (Tag.PublicKey, Tag.PublicSubkey):
            key = packet
        elif packet.signature_type == SignatureType.SubkeyBinding:
            validity = packet.key_validity_period
            end = key.key_created + validity if validity else _NEVER
            bindings.append((packet.signature_created, bytes.fromhex(key.key_id), end))
    return {key_id: end for _, key_id, end in sorted(bindings)}


def _signer(key: PrivateKey) -> pysequoia.PySigner:
    """Caches the unlocked key for an hour: unlocking is slow, but is the only expiry check."""
    return _cached_signer(key, time.monotonic() // _SIGNER_SECS)


@lru_cache(maxsize=64)
def _cached_signer(key: PrivateKey, _period: float) -> pysequoia.PySigner:
    return _unlock(_parse_secret_key(key), key, pysequoia.Tsk.signer, "sign")


def _decryptors(key: PrivateKey) -> Iterator[pysequoia.PyDecryptor]:
    """One for the whole key, then one per subkey, as pysequoia tries only the first subkey."""
    secret = _parse_secret_key(key)
    yield _unlock(secret, key, pysequoia.Tsk.decryptor, "decrypt")
    groups: list[list[Packet]] = [[]]
    for packet in PacketPile.from_bytes(bytes(secret)):
        if packet.tag in (Tag.SecretSubkey, Tag.PublicSubkey):
            groups.append([])
        groups[-1].append(packet)
    primary, *subkeys = groups
    for subkey in subkeys if len(subkeys) > 1 else ():
        with suppress(PgpError):
            alone = pysequoia.Tsk.from_packets(primary + subkey)
            yield _unlock(alone, key, pysequoia.Tsk.decryptor, "decrypt")


def _encrypt(public_key: bytes, signer: PrivateKey | None, armor: bool) -> None:
    with _as_pgp_error("could not encrypt"):
        keys = _recipients_and_signer(public_key, signer)
        pysequoia.encrypt_file("/dev/stdin", "/dev/stdout", *keys, armor=armor)


def _decrypt(source: str, key: PrivateKey, signed_by: bytes | None) -> None:
    signers = _certificates(signed_by) if signed_by else []
    issuers: list[str] = []

    def find_signers(key_ids: list[str]) -> list[pysequoia.Cert]:
        issuers.extend(key_ids)
        return signers

    store = find_signers if signers else None
    with _as_pgp_error("is damaged, is not OpenPGP, or uses bzip2 or a weak cipher"):
        _refuse_several_messages(source)
        for decryptor in _decryptors(key):
            try:
                result = pysequoia.decrypt_file(source, "/dev/stdout", decryptor, store)
            except RuntimeError as error:
                if "No key to decrypt" in str(error):
                    continue
                if "Signature verification failed" in str(error):
                    raise _no_good_signature(issuers) from None
                raise
            if signers and not result.valid_sigs:
                raise _no_good_signature(issuers)
            return
    raise PgpError("is not encrypted to this privateKey")


def _no_good_signature(issuers: list[str]) -> PgpError:
    if not issuers:
        return PgpError("is not signed, and signedBy requires a signature")
    return PgpError(
        f"has no good signature by the signedBy key: the one by {issuers[0].upper()} is by another "
        "key, does not match the content, uses SHA-1, is dated in the future, or was made with "
        "a key that is revoked, had expired, or has been renewed since"
    )


def _refuse_several_messages(source: str) -> None:
    """Raises if there are several armored messages, as pysequoia would read only the first."""
    with Path(source).open("rb") as file:
        starts, overlap = 0, b""
        while chunk := file.read(_CHUNK_BYTES):
            starts += (overlap + chunk).count(_ARMOR_START)
            overlap = chunk[1 - len(_ARMOR_START) :]
    if starts > 1:
        raise PgpError("holds several OpenPGP messages; each needs a file of its own")


def _parse_secret_key(key: PrivateKey) -> pysequoia.Tsk:
    with suppress(RuntimeError):
        secret = pysequoia.Tsk.from_bytes(key.data.removeprefix(BOM_UTF8))
        if bytes(secret) != bytes(secret.extract_certificate()):
            return secret
    hint = "`gpg --export-secret-keys --armor NAME` writes one"
    raise PgpError(f"is not one OpenPGP private key; {hint}")


def _unlock(
    secret: pysequoia.Tsk, key: PrivateKey, use: Callable[[pysequoia.Tsk, str | None], T], verb: str
) -> T:
    for passphrase in (None, key.passphrase):
        try:
            return use(secret, passphrase)
        except RuntimeError as error:
            if passphrase is None and "is encrypted" not in str(error):
                raise PgpError(f"has no key that can {verb}: expired, revoked or weak") from None
    problem = "does not unlock it" if key.passphrase else "is not set"
    raise PgpError(f"is locked, and passphrase {problem}")
