"""The control file that tells a partner that a data file is complete."""

from dataclasses import replace

from ... import paths
from ...config.control_file import ControlFile
from ...config.credentials import CredentialError, SecretValue
from ...errors import Cause, InvalidRecordError, ServerRefusalError
from ...journal.intents import FileIntent
from ...templates import Field, FileInfo, NameOrigin, parse_template
from ..upload import MemoryBody, Upload


def control_file_of(settings: ControlFile, data: FileInfo) -> FileInfo:
    """Where the control file of `data` goes. Raises if a template cannot take the file's values."""
    if settings.uses("recordType") and not data.record_type:
        raise InvalidRecordError("the control file needs a record type; send X-Record-Type")
    folder, slash, data_name = data.path.rpartition("/")
    folder = folder + slash if settings.directory is None else settings.directory
    template = parse_template(settings.name or "{name}" + settings.extension)
    name = data.render(template)
    if settings.name and (problem := paths.name_problem(name)):
        raise InvalidRecordError(f"controlFile.name gives {name!r}, which {problem}")
    if folder + data_name == data.path and data.origin is not NameOrigin.RANDOM:
        _refuse_control_name(settings, data_name, name, template.parts)
    for each in settings.templates:
        data.render(each, {"records": 0, "bytes": 0, "sha256": ""})
    if settings.text:
        parse_template(settings.text).check_separators(data.values, "controlFile.text")
    origin = NameOrigin.CLIENT if data.origin is NameOrigin.CLIENT else NameOrigin.TEMPLATE
    if data.origin is NameOrigin.RANDOM and data.random in name:
        origin = NameOrigin.RANDOM
    return replace(data, prefix=folder, name=name, origin=origin)


def _refuse_control_name(
    settings: ControlFile, data_name: str, control_name: str, parts: list[str | Field]
) -> None:
    """A data file with the name of another's control file would mark that one as complete."""
    name = data_name.lower()
    looks_like_one = name == control_name.lower()
    match parts:
        case [str(start), Field("name" | "stem"), str(end)] if start or end:
            looks_like_one |= name.startswith(start.lower()) and name.endswith(end.lower())
    if looks_like_one:
        how = f"fits {settings.name}" if settings.name else f"ends in {settings.extension}"
        raise InvalidRecordError(f"the name {data_name} {how}, as only a control file may")


class ControlFileTemplate:
    """One data file's control file. Make it before the upload, as only the constructor can fail."""

    def __init__(self, settings: ControlFile, data: FileInfo) -> None:
        self._settings = settings
        self._data = data
        self.file = control_file_of(settings, data)
        self._secrets = {
            key: _read_secret(key, value)
            for key, value in settings.lines.items()
            if isinstance(value, SecretValue)
        }

    def render(self, records: int, size: int, sha256: str) -> bytes:
        settings, data = self._settings, self._data
        fields = {"records": records, "bytes": size, "sha256": sha256}
        text = data.render(parse_template(settings.text or ""), fields)
        for key, value in settings.lines.items():
            if isinstance(value, str):
                text += f"{key}={data.render(parse_template(value, lenient=True), fields)}\n"
            else:
                text += f"{key}={self._secrets[key]}\n"
        return text.encode()

    def upload(self, intent: FileIntent) -> Upload:
        """Call it once the data file has landed, when the size and digest of a stream are known."""
        data = intent.entry
        body = MemoryBody([self.render(data.intent.records, data.size, data.sha256)])
        return Upload(self.file, body, intent.for_control_file())


def _read_secret(key: str, value: SecretValue) -> str:
    try:
        return value.read()
    except CredentialError as error:
        message = f"controlFile.lines.{key}: {error}"
        raise ServerRefusalError(message, Cause.SERVER, permanent=True) from None
