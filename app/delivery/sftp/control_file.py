"""The control file that tells a partner that a data file is complete."""

import hashlib
import posixpath
from functools import partial

from ...config.credentials import CredentialError, SecretValue
from ...config.destination import PLACEHOLDER, ControlFile
from ...errors import Cause, InvalidRecordError, ServerRefusalError
from ...remote.sftp.session import in_blocks
from ...threads import Offload
from ...units import MIB
from ..upload import MemoryBody, Upload


class ControlFileTemplate:
    """One data file's control file. Make it before the upload, as only the constructor can fail."""

    def __init__(self, settings: ControlFile, data: Upload) -> None:
        self._settings = settings
        self._data = data
        self._name = posixpath.basename(data.path)
        path = data.path if settings.directory is None else settings.directory + self._name
        self.path = path + settings.extension
        looks_like_one = self._name.lower().endswith(settings.extension.lower())
        if looks_like_one and path == data.path and not data.name_is_random:
            raise InvalidRecordError(
                f"X-File-Name ends in {settings.extension}, as only a control file may"
            )
        if settings.uses("recordType") and not data.record_type:
            raise InvalidRecordError("the control file needs a record type; send X-Record-Type")
        self._secrets = {
            key: _read_secret(key, value)
            for key, value in settings.lines.items()
            if isinstance(value, SecretValue)
        }

    async def render(self, offload: Offload) -> Upload:
        """Call it after the upload, when the size and digest of a stream are known."""
        data, digest = self._data, hashlib.sha256()
        if self._settings.uses("sha256"):
            async for block in in_blocks(data.body.read(), 4 * MIB):
                await offload(partial(digest.update, block))
        fields = {
            "name": self._name,
            "path": data.path,
            "records": str(data.records),
            "bytes": str(data.body.size),
            "sha256": digest.hexdigest(),
            "recordType": data.record_type,
        }
        values = {
            key: PLACEHOLDER.sub(lambda match: fields[match[1]], value)
            if isinstance(value, str)
            else self._secrets[key]
            for key, value in self._settings.lines.items()
        }
        text = "".join(f"{key}={value}\n" for key, value in values.items())
        body = MemoryBody([text.encode()])
        return Upload("", self.path, body, name_is_random=data.name_is_random)


def _read_secret(key: str, value: SecretValue) -> str:
    try:
        return value.read()
    except CredentialError as error:
        message = f"controlFile.lines.{key}: {error}"
        raise ServerRefusalError(message, Cause.SERVER, permanent=True) from None
