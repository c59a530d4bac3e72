"""SSH authentication: reads an account's secrets, offers them, and explains a refusal."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

import asyncssh
from asyncssh import SSHCertificate, SSHKey, SSHKeyPair

from ...config.credentials import CredentialError, SecretRef
from ...config.ssh import SshAccount
from .asyncssh_internals import is_user_certificate, key_pairs, watch_auth_failures

LEGACY_HINT = "For an old server, set legacyAlgorithms: true"
_KEY, _PASSWORD = "private key", "password"


@dataclass(frozen=True, repr=False)
class Secrets:
    """What an account authenticates with."""

    password: str | None = None
    key: SSHKey | None = None
    certificate: SSHCertificate | None = None

    def check_expiry(self) -> None:
        """Not checked at the start, where one expired certificate would stop every destination."""
        if self.certificate and (end := self.certificate.expire_time) and end <= time.time():
            when = f"{datetime.fromtimestamp(end, UTC):%Y-%m-%d %H:%M} UTC"
            raise CredentialError(f"certificate: expired on {when}. Put a new one in its place")


@dataclass(eq=False, repr=False, kw_only=True)
class SignIn(asyncssh.SSHClient):
    """Offers the key and then the password, where the server asks for them, on one connection."""

    legacy: bool
    secrets: Secrets = Secrets()

    _tried: set[str] = field(default_factory=set)
    _trying: str | None = None
    _accepted: list[str] = field(default_factory=list)
    """What the server accepted, although it then asked for another method."""
    _methods: Sequence[str] = ()
    """The methods that the server asked for last."""
    _pairs: list[SSHKeyPair] = field(default_factory=list)
    _password_expired: bool = False
    _asked_for_prompts: bool = False
    _unanswered_prompt: bool = False

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        watch_auth_failures(conn, self._on_failure)
        self._prepare_key()

    def _prepare_key(self) -> None:
        key, certificate = self.secrets.key, self.secrets.certificate
        self._pairs = []
        if key and _KEY not in self._accepted:
            self._pairs = key_pairs(key, certificate, also_sha1=self.legacy)

    def _on_failure(self, methods: Sequence[str], partial_success: bool) -> None:
        self._methods = methods
        if partial_success and self._trying and self._trying not in self._accepted:
            self._accepted.append(self._trying)
            self._prepare_key()  # a server may have refused it only because it came first

    def public_key_auth_requested(self) -> list[SSHKeyPair] | None:
        if not self._pairs:
            return None
        self._trying = _KEY
        self._tried.add(_KEY)
        return [self._pairs.pop(0)]

    def password_auth_requested(self) -> str | None:
        # Send the password once per connection: a second refusal would count towards a lock-out.
        if not self._has_unsent_password():
            return None
        self._trying = _PASSWORD
        self._tried.add(_PASSWORD)
        return self.secrets.password

    def _has_unsent_password(self) -> bool:
        return bool(self.secrets.password) and _PASSWORD not in self._tried

    def password_change_requested(self, prompt: str, lang: str) -> tuple[str, str]:
        self._password_expired = True
        return NotImplemented  # type: ignore[no-any-return]

    def kbdint_auth_requested(self) -> str | None:
        # Try keyboard-interactive once: a server may offer it endlessly without sending a prompt.
        if self._asked_for_prompts or not self._has_unsent_password():
            return None
        self._asked_for_prompts, self._trying = True, None
        return ""

    def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        """Answers a lone prompt with the password, whatever its language."""
        if not prompts:
            return []
        if len(prompts) == 1 and (password := self.password_auth_requested()):
            return [password]
        self._unanswered_prompt = True
        return None

    def explain_refusal(self, username: str) -> str:
        """Says what the server accepted, what it refused or still wants, and what to change."""
        user, secrets = f"for user {username}", self.secrets
        refused = [s for s in (_KEY, _PASSWORD) if s in self._tried and s not in self._accepted]
        accepted = f"accepted the {' and the '.join(self._accepted)}" if self._accepted else ""
        lead = f"the server {accepted}, but" if accepted else "the server"
        if self._password_expired:
            hint = "Change it, and put the new one in the credential"
            return f"{lead} refused the password given {user}: it has expired. {hint}"
        if self._unanswered_prompt:
            hint = "Ask the partner for a sign-in without it, such as a privateKey alone"
            return f"{lead} asks for more than a password {user}, such as a code. {hint}"
        if refused:
            checks = ", and ".join(map(self._what_to_check, refused))
            hint = f"Check {checks}" if accepted else f"Check username, and {checks}"
            old_key = secrets.key and secrets.key.get_algorithm() in ("ssh-rsa", "ssh-dss")
            if _KEY in refused and old_key and not self.legacy:
                hint += f". {LEGACY_HINT}"
            return f"{lead} refused the {' and the '.join(refused)} given {user}. {hint}"
        methods = ascii(", ".join(self._methods)[:200])
        if not secrets.key and "publickey" in self._methods:
            hint = "set privateKey"
        elif not secrets.password and {"password", "keyboard-interactive"} & {*self._methods}:
            hint = "set password"
        else:
            hint = "ask the partner to require at most one key and one password"
        if accepted:
            return f"{lead} wants a second method {user}: {methods}. Keep what is set, and {hint}"
        kinds = " or ".join(["keys"] * bool(secrets.key) + ["passwords"] * bool(secrets.password))
        wants = f"takes no {kinds} {user}, or first wants another method: {methods}"
        return f"the server {wants}. Check username, or {hint}"

    def _what_to_check(self, secret: str) -> str:
        if secret == _PASSWORD:
            return "that the credential holds that user's password"
        if self.secrets.certificate:
            signer = "that the server trusts the signer of certificate"
            return f"{signer}, that it is valid yet, and that its principals admit that user"
        return "that the server has the public half of privateKey for that user"


def read_secrets(account: SshAccount) -> Secrets:
    """The private key may be slow to unlock. Errors name the setting."""
    password = _read("password", account.password)
    if not (key_text := _read("privateKey", account.private_key)):
        return Secrets(password)
    key = _import_key(key_text, _read("passphrase", account.passphrase))
    text = _read("certificate", account.certificate)
    return Secrets(password, key, _import_certificate(text, key) if text else None)


def _read(setting: str, secret: SecretRef | None) -> str | None:
    try:
        return secret.read() if secret else None
    except CredentialError as error:
        raise CredentialError(f"{setting}: {error}") from None


def _import_certificate(text: str, key: SSHKey) -> SSHCertificate:
    try:
        certificate = asyncssh.import_certificate(text.strip() + "\n")
    except ValueError:
        reason = "is not an OpenSSH certificate; give the file that ends in -cert.pub"
        raise CredentialError(f"certificate: {reason}") from None
    if not is_user_certificate(certificate):
        raise CredentialError("certificate: is a host or X.509 certificate, not an OpenSSH user's")
    if (certified := certificate.key.get_fingerprint()) != key.get_fingerprint():
        reason = f"is for the key {certified}, but privateKey is {key.get_fingerprint()}"
        raise CredentialError(f"certificate: {reason}")
    return certificate


@lru_cache(maxsize=64)
def _import_key(text: str, passphrase: str | None) -> SSHKey:
    try:
        return asyncssh.import_private_key(text.strip() + "\n", passphrase)
    except ValueError as error:
        if "passphrase" in str(error).lower() or "ENCRYPTED" in text:
            problem = "does not unlock it" if passphrase else "is not set"
            reason = f"is encrypted, and passphrase {problem}"
        elif text.startswith("PuTTY"):
            reason = "is a PuTTY key; convert it with `puttygen KEY -O private-openssh -o FILE`"
        elif text.startswith(("ssh-", "ecdsa-")):
            reason = "is a public key; give the private half, the file without .pub"
        else:
            reason = "is not an RSA, ed25519 or ECDSA private key in OpenSSH or PEM format"
        raise CredentialError(f"privateKey: {reason}") from None
