"""Makes the trigger file that tells a partner that a data file is whole."""

import hashlib
import posixpath

from ...config.control_file import PLACEHOLDER, ControlFile
from ...config.credentials import CredentialError, SecretValue
from ...errors import Cause, InvalidRecordError, ServerRefusalError
from ...formats.base import FileBody
from ..uploader import Upload


def control_parcel(settings: ControlFile, data: Upload) -> Upload:
    name = posixpath.basename(data.path)
    path = data.path if settings.directory is None else settings.directory + name
    if data.named and path == data.path and name.lower().endswith(settings.extension.lower()):
        raise InvalidRecordError(
            f"X-File-Name ends in {settings.extension}, as only a control file may"
        )
    if settings.uses("recordType") and not data.record_type:
        raise InvalidRecordError("the control file needs a record type; send X-Record-Type")
    digest = hashlib.sha256()
    if settings.uses("sha256"):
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
    return Upload(path + settings.extension, FileBody([text.encode()], 0), named=data.named)


def _read_secret(key: str, value: SecretValue) -> str:
    try:
        return value.read()
    except CredentialError as error:
        message = f"controlFile.lines.{key}: {error}"
        raise ServerRefusalError(message, Cause.SERVER, permanent=True) from None
