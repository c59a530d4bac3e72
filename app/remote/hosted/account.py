"""An account on the hosted server: its credentials, its files, and what it has open."""

import hashlib
import hmac
import ipaddress
import time
from collections.abc import Callable

import asyncssh
from asyncssh.saslprep import saslprep

from ... import logs
from ...config.credentials import CredentialError
from ...config.hosted import HostedSource
from ...metrics import Metrics
from .metrics import AccountMetrics
from .store import MAX_ENTRIES, AccountStore
from .tree import AccountTree

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_MIN_RSA_BITS = 2048


class HostedAccount:
    """What all connections of one account share."""

    def __init__(
        self, settings: HostedSource, metrics: Metrics, now: Callable[[], float] = time.time
    ) -> None:
        self.settings = settings
        self.store = store = AccountStore(settings.folder, settings.quota_bytes, now)
        self.tree = AccountTree(store)
        self.keys = {_public_key(line).public_data for line in settings.authorized_keys}
        self.started = int(now())
        self.connections = self.sessions = self.open_files = self.open_folders = 0
        self.metrics = AccountMetrics(metrics, settings.id)
        self.metrics.connections.set_function(lambda: self.connections)
        self.metrics.used_bytes.set_function(lambda: store.used_bytes)
        self.metrics.entries.set_function(lambda: store.entry_count)
        self.metrics.quota_bytes.set(settings.quota_bytes)
        self.metrics.entry_limit.set(MAX_ENTRIES)

    def allows(self, address: Address) -> bool:
        ranges = self.settings.allow_from
        return ranges is None or any(address in network for network in ranges)

    def has_password(self, given: str) -> bool:
        """Reads the credential, so that changing it needs no restart. Call it in a thread."""
        try:
            expected = self.settings.password and saslprep(self.settings.password.read())
        except ValueError as error:
            detail = str(error) if isinstance(error, CredentialError) else "is not valid in SSH"
            logs.warning("a password cannot be used", source=self.settings.id, detail=detail)
            return False
        return bool(expected) and hmac.compare_digest(_digest(given), _digest(expected or ""))


def account_errors(settings: HostedSource) -> list[str]:
    """What is wrong with the account's credentials, each as `setting: reason`."""
    errors = []
    for index, line in enumerate(settings.authorized_keys):
        try:
            _public_key(line)
        except ValueError as error:
            errors.append(f"authorizedKeys[{index}]: {error}")
    try:
        if settings.password:
            saslprep(settings.password.read())
    except ValueError:
        errors.append("password: must be one line of UTF-8 text, without control characters")
    return errors


def _public_key(line: str) -> asyncssh.SSHKey:
    """No error repeats the line, which may be a private key."""
    if "PRIVATE KEY" in line or line.startswith("PuTTY-User-Key-File"):
        raise ValueError("is a private key; give the public one, from the .pub file")
    if sum(each.lstrip().startswith(("ssh-", "ecdsa-", "sk-")) for each in line.splitlines()) > 1:
        raise ValueError("holds several keys; give each as an entry of the list")
    try:
        key = asyncssh.import_public_key(line.strip())
    except ValueError:
        form = "a whole public key, such as 'ssh-ed25519 AAAA...', with no options before it"
        raise ValueError(f"must be {form}") from None
    is_rsa = key.get_algorithm() == "ssh-rsa"
    if key.get_algorithm() == "ssh-dss" or (is_rsa and len(key.public_data) < _MIN_RSA_BITS // 8):
        raise ValueError(f"is too weak; use ed25519, ECDSA, or RSA of {_MIN_RSA_BITS} bits or more")
    return key


def _digest(password: str) -> bytes:
    """Of one length, so that a comparison's time says nothing of the password's."""
    return hashlib.sha256(password.encode(errors="surrogatepass")).digest()
