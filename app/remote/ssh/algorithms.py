"""What an SSH connection offers. SHA-1, MD5, DSA and CBC are left to `legacyAlgorithms`."""

from collections.abc import Iterable
from typing import Any

KEY_TYPES = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "ssh-rsa",
    "ssh-ed448",
    "ssh-dss",
)
"""The types of host key, in order of preference."""

_FASTEST_FIRST = (
    "aes128-gcm@openssh.com,aes256-gcm@openssh.com,chacha20-poly1305@openssh.com,"
    "aes128-ctr,aes192-ctr,aes256-ctr"
)
_MODERN = {
    "kex_algs": "-*-sha1",
    "encryption_algs": _FASTEST_FIRST,
    "mac_algs": "-hmac-sha1*",
}
_LEGACY = {
    "kex_algs": "+diffie-hellman-group-exchange-sha1,diffie-hellman-group1-sha1",
    "encryption_algs": f"{_FASTEST_FIRST},aes128-cbc,aes192-cbc,aes256-cbc,3des-cbc",
    "mac_algs": "+hmac-sha1-96,hmac-md5",
    "signature_algs": "+ssh-rsa,ssh-dss",
}
_NO_AMBIENT_STATE = {
    "config": None,
    "agent_path": None,
    "gss_host": None,
    "x509_trusted_certs": None,
    "client_host_keysign": False,
}


def host_key_algorithms(key_types: Iterable[str], *, legacy: bool) -> list[str]:
    """The signature algorithms by which a server can prove a key of those types."""
    special = {
        "ssh-rsa": ["rsa-sha2-512", "rsa-sha2-256", *(["ssh-rsa"] if legacy else [])],
        "ssh-dss": ["ssh-dss"] if legacy else [],
    }
    return [name for key_type in key_types for name in special.get(key_type, [key_type])]


def connection_options(key_types: Iterable[str], *, legacy: bool) -> dict[str, Any]:
    """Options for `asyncssh.connect`. It trusts no host key but those its client accepts."""
    return {
        "known_hosts": ([], [], []),
        "server_host_key_algs": host_key_algorithms(key_types, legacy=legacy),
        "compression_algs": ["none", "zlib@openssh.com", "zlib"],
        **(_LEGACY if legacy else _MODERN),
        **_NO_AMBIENT_STATE,
    }
