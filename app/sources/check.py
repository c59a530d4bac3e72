"""Checks a source before it is used: its settings, and that its server can be listed."""

from contextlib import aclosing

from ..config.source import AnySource
from ..decoding.csv.dialect import dialect_of
from ..errors import SftpostError
from ..remote.ssh import connect
from ..units import show_count
from .factory import filesystem_for, strategy_for
from .unpacking import decryption_errors


def settings_errors(settings: AnySource) -> list[str]:
    """Checks the keys and the delimiter, which `app.config` cannot parse."""
    errors = decryption_errors(settings)
    if settings.type == "sftp":
        errors += connect.key_errors(settings)
    if settings.format in ("csv", "tsv", "delimited"):
        try:
            dialect_of(settings)
        except ValueError as error:
            errors.append(f"delimiter: {error}")
    return errors


async def check_source(settings: AnySource) -> str:
    """Lists the server and returns a line for `sftpost check`, or raises."""
    async with aclosing(filesystem_for(settings)) as fs:
        listing = await strategy_for(settings).list_files(fs)
    if listing.truncated:
        raise SftpostError(listing.unreadable[listing.truncated[0]])
    if listing.unreadable:
        raise SftpostError(f"{min(listing.unreadable.values())}. Have the account's rights checked")
    if listing.missing and not settings.allow_empty:
        raise SftpostError(f"{listing.warnings[0]}. Correct the path, or set allowEmpty: true")
    listed = show_count(len(listing.files), "file")
    return "; ".join([f"signed in and listed {listed}", *listing.warnings])
