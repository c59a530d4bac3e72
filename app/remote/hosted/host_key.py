"""The hosted server's host key."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import asyncssh

from ...config.hosted import ServerSettings, server_folder
from ...errors import SftpostError
from .index import make_private_folder, sync_folder


def host_key(settings: ServerSettings, state_dir: Path) -> asyncssh.SSHKey:
    """`server.privateKey`, or else the key in `stateDir`, which is made if there is none."""
    if settings.private_key:
        return _parse(settings.private_key.read_bytes(), "server.privateKey")
    path = server_folder(state_dir) / "host_key"
    try:
        if not path.exists():
            _make(path)
        return _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SftpostError(f"the host key {path} cannot be used: {error.strerror}") from None


def fingerprint(settings: ServerSettings, state_dir: Path) -> str:
    return host_key(settings, state_dir).get_fingerprint()


def host_key_errors(settings: ServerSettings) -> list[str]:
    try:
        if settings.private_key:
            host_key(settings, Path())
    except SftpostError as error:
        return [str(error)]
    return []


def _parse(data: bytes, place: str) -> asyncssh.SSHKey:
    with suppress(ValueError):
        if (key := asyncssh.import_private_key(data)).get_algorithm() != "ssh-dss":
            return key
    raise SftpostError(f"{place}: must be a private ed25519, ECDSA or RSA key with no passphrase")


def _make(path: Path) -> None:
    """If `check` and `serve` both make one, the first link wins and both use that key."""
    make_private_folder(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(asyncssh.generate_private_key("ssh-ed25519").export_private_key())
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
    sync_folder(path.parent)
