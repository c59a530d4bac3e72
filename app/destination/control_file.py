"""Makes the trigger file that tells a partner that a data file is whole."""

import hashlib
import posixpath

from ..config.control_file import PLACEHOLDER, ControlFile, SecretValue
from ..config.credentials import CredentialError
from ..errors import Cause, RemoteError
from ..formats.base import Content
from .lander import Parcel


def control_parcel(settings: ControlFile, data: Parcel) -> Parcel:
    name = posixpath.basename(data.path)
    digest = hashlib.sha256()
    if any("{sha256}" in value for value in settings.lines.values() if isinstance(value, str)):
        for chunk in data.content.chunks:
            digest.update(chunk)
    facts = {
        "name": name,
        "path": data.path,
        "records": str(data.content.records),
        "bytes": str(data.content.size),
        "sha256": digest.hexdigest(),
        "recordType": data.record_type,
    }

    def fill_in(key: str, value: str | SecretValue) -> str:
        if isinstance(value, str):
            return PLACEHOLDER.sub(lambda placeholder: facts[placeholder[1]], value)
        return _read_secret(key, value)

    text = "".join(f"{key}={fill_in(key, value)}\n" for key, value in settings.lines.items())
    path = data.path if settings.directory is None else settings.directory + name
    return Parcel(path + settings.extension, Content([text.encode()], 0), named=data.named)


def _read_secret(key: str, value: SecretValue) -> str:
    try:
        secret = value.credential.read()
        if not secret.isprintable():
            raise CredentialError("must be one line of text")
    except CredentialError as error:
        message = f"controlFile.lines.{key}: {error}"
        raise RemoteError(message, Cause.SERVER, permanent=True) from None
    return secret
