"""Chooses a file's compression from its name, where the `compression` setting is not given."""

from ..config.output import LEVELS, OutputSettings
from ..errors import InvalidRecordError
from .endings import COMPRESSIONS, PGP_ENDINGS

_COMPRESSIONS = COMPRESSIONS | {
    ".gzip": "gzip",
    ".zstd": "zstd",
    ".snappy": "snappy",
    **dict.fromkeys((".csv", ".tsv", ".psv", ".txt", ".json", ".jsonl", ".ndjson"), "none"),
}
_NOT_WRITTEN = (".bz2", ".xz", ".lzma", ".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".xlsx")
_COMPRESSED_INSIDE = ("parquet", "avro")


def settings_for_name(settings: OutputSettings, name: str, *, otherwise: str) -> OutputSettings:
    """The settings with the compression that `name` ends in, or `otherwise` if it says none.

    Raises `InvalidRecordError` for an ending that the file's bytes could not match.
    """
    name = name.lower()
    may_be_encrypted = settings.encrypt or settings.format == "bytes"
    if name.endswith((".pgp", ".gpg")) and not may_be_encrypted:
        raise InvalidRecordError(f"ends in {name[-4:]}, but the destination has no encrypt setting")
    if "compression" in settings.model_fields_set:
        return settings
    if settings.encrypt and name.endswith(PGP_ENDINGS):
        name = name.rpartition(".")[0]
    if unknown := [ending for ending in _NOT_WRITTEN if name.endswith(ending)]:
        raise InvalidRecordError(
            f"ends in {unknown[0]}, which sftpost does not write; use .gz or .zip"
        )
    ending = next((ending for ending in _COMPRESSIONS if name.endswith(ending)), "")
    compression = _COMPRESSIONS.get(ending, otherwise)
    if settings.format in _COMPRESSED_INSIDE:
        if ending and compression != "none":
            format_ = settings.format
            raise InvalidRecordError(
                f"ends in {ending}, but {format_} is compressed inside; end in .{format_}"
            )
        return settings
    low, high = LEVELS.get(compression, (0, -1))
    level = settings.compression_level
    level = level if level is not None and low <= level <= high else None
    return settings.model_copy(update={"compression": compression, "compression_level": level})
