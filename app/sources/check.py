"""Checks a source before it is used: its settings, and that its server can be listed."""

from contextlib import aclosing

from ..config.source import AnySource
from ..decoding.csv.dialect import dialect_of
from ..errors import SftpostError
from ..remote.ssh import connect
from .site import list_files, store_for
from .unpacking import decryption_errors


def settings_errors(settings: AnySource) -> list[str]:
    """What is wrong with settings that the configuration's own rules cannot judge."""
    faults = decryption_errors(settings)
    if settings.type == "sftp":
        faults += connect.key_errors(settings)
    if settings.format in ("csv", "tsv", "delimited"):
        try:
            dialect_of(settings)
        except ValueError as error:
            faults.append(f"delimiter: {error}")
    return faults


async def check_source(settings: AnySource) -> str:
    async with aclosing(store_for(settings)) as store:
        listing = await list_files(store, settings)
    if listing.truncated:
        raise SftpostError(listing.unreadable[listing.truncated[0]])
    if listing.unreadable:
        raise SftpostError(f"{min(listing.unreadable.values())}. Have the account's rights checked")
    if listing.missing and not settings.allow_empty:
        raise SftpostError(f"{listing.warnings[0]}. Correct the path, or set allowEmpty: true")
    count = len(listing.files)
    return "; ".join(
        [f"signed in and listed {count:,} file{'s' * (count != 1)}", *listing.warnings]
    )
