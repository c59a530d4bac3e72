"""Our side of an SSH handshake: judging the host key, and showing a password or private key."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache

import asyncssh

from ...config.credentials import CredentialError
from ...config.ssh import SshAccount
from ..direct import Direct
from .algorithms import connection_options
from .host_keys import HostKey

_KEEPALIVE_SECS = 30


class Client(asyncssh.SSHClient):
    """For one connection. What it saw explains a failure."""

    def __init__(
        self,
        accepts: Callable[[HostKey], bool],
        password: str | None = None,
        key: asyncssh.SSHKey | None = None,
    ) -> None:
        self._accepts = accepts
        self._password = password
        self.key = key
        self.refused_key: HostKey | None = None
        self.showed_password = False
        self.password_expired = False
        self.wanted_more = False
        """Whether the server asked for something besides the password."""
        self._connection: asyncssh.SSHClientConnection | None = None
        self._saw_key = False
        self._asked_for_prompts = False

    def was_turned_away(self, error: Exception) -> bool:
        """Whether an SSH server hung up before it showed a key.

        Dropbear and others do so, without a word, when we have no algorithm in common.
        """
        greeted = self._connection and self._connection.get_extra_info("server_version")
        hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
        return bool(greeted) and hung_up and not self._saw_key

    async def connect(
        self,
        address: tuple[str, int],
        username: str,
        key_types: Sequence[str],
        *,
        legacy: bool,
        tunnel: asyncssh.SSHClientConnection | None = None,
    ) -> asyncssh.SSHClientConnection:
        # asyncssh needs these, even for a nameless UID.
        os.environ.setdefault("USER", "sftpost")
        os.environ.setdefault("HOME", "/nonexistent")
        return await asyncssh.connect(
            *address,
            tunnel=tunnel or Direct(),  # type: ignore[arg-type] # it is never closed
            username=username,
            client_factory=lambda: self,
            client_keys=_key_pairs(self.key, legacy=legacy) if self.key else None,
            keepalive_interval=_KEEPALIVE_SECS,
            **connection_options(key_types, legacy=legacy),
        )

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._connection = conn

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        shown, self._saw_key = HostKey.of(key), True
        self.refused_key = None if self._accepts(shown) else shown
        return self.refused_key is None

    def password_auth_requested(self) -> str | None:
        # Each sign-in shows the password once: a second refusal would count towards a lock-out.
        password, self._password = self._password, None
        self.showed_password |= password is not None
        return password

    def password_change_requested(self, prompt: str, lang: str) -> tuple[str, str]:
        self.password_expired = True
        return NotImplemented  # type: ignore[no-any-return]

    def kbdint_auth_requested(self) -> str | None:
        # Only once: a server may offer prompts, have none, and go on offering them.
        asked, self._asked_for_prompts = self._asked_for_prompts, True
        return None if asked or self._password is None else ""

    def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        """Answers a lone prompt with the password, whatever its language."""
        if not prompts:
            return []
        if len(prompts) == 1 and (password := self.password_auth_requested()):
            return [password]
        self.wanted_more = True
        return None


def read_secrets(account: SshAccount) -> tuple[str | None, asyncssh.SSHKey | None]:
    """The password or the private key. Errors start with the setting. Unlocking may be slow."""
    texts = {}
    for setting, place in (
        ("password", account.password),
        ("privateKey", account.private_key),
        ("passphrase", account.passphrase),
    ):
        try:
            texts[setting] = place.read() if place else None
        except CredentialError as error:
            raise CredentialError(f"{setting}: {error}") from None
    key = texts["privateKey"]
    return texts["password"], _import_key(key, texts["passphrase"]) if key else None


@lru_cache(maxsize=64)
def _import_key(text: str, passphrase: str | None) -> asyncssh.SSHKey:
    try:
        return asyncssh.import_private_key(text.strip() + "\n", passphrase)
    except ValueError as error:
        if "passphrase" in str(error).lower() or "ENCRYPTED" in text:
            fault = "is encrypted, and passphrase " + (
                "does not unlock it" if passphrase else "is not set"
            )
        elif text.startswith("PuTTY"):
            fault = "is a PuTTY key; convert it with `puttygen KEY -O private-openssh -o FILE`"
        elif text.startswith(("ssh-", "ecdsa-")):
            fault = "is a public key; give the private half, the file without .pub"
        else:
            fault = "is not an RSA, ed25519 or ECDSA private key in OpenSSH or PEM format"
        raise CredentialError(f"privateKey: {fault}") from None


def _key_pairs(key: asyncssh.SSHKey, *, legacy: bool) -> list[asyncssh.SSHKeyPair]:
    pairs = list(asyncssh.load_keypairs([key]))
    if legacy and key.get_algorithm() == "ssh-rsa":
        # Old servers do not say which signatures they take, so SHA-1 gets a turn of its own.
        (with_sha1,) = asyncssh.load_keypairs([key])
        with_sha1.sig_algorithms = [b"ssh-rsa"]
        with_sha1.set_sig_algorithm(b"ssh-rsa")
        pairs.append(with_sha1)
    return pairs
