"""A source's server: connecting to it, listing it, and proving that both work."""

from contextlib import aclosing

from ..config.source import AnySource, MoveTo, SourceSettings
from ..decoding.csv.dialect import dialect_of
from ..errors import SftpostError
from ..remote.filesystem import FileSystem
from ..remote.sftp.sftp_fs import SftpFileSystem
from ..remote.ssh import connect
from .discovery import Listing
from .glob import split
from .loads.control_file import is_control_file
from .unpacking import decryption_errors
from .walking import discover


def store_for(settings: AnySource) -> FileSystem:
    if settings.type == "sftp":
        return SftpFileSystem(settings)
    from ..remote.ftp.ftp_fs import FtpFileSystem

    return FtpFileSystem(settings)


async def list_files(store: FileSystem, settings: SourceSettings) -> Listing:
    """With `controlFiles`, the files that end in `.ctl` are those of the control folder."""
    skipped = [settings.after_read.move_to] if isinstance(settings.after_read, MoveTo) else []
    chosen = settings.path_regex.search if settings.path_regex else bool
    if not (loads := settings.control_files):
        removes = settings.removes_files
        return await discover(
            store, settings.paths, skipped, chosen, claims=removes, confined=removes
        )
    # Control files come first: what they name was there before them, and so is listed.
    in_folder = [f"{loads.directory}/*"]
    controls = await discover(store, in_folder, skipped, is_control_file, confined=True)
    if split(loads.directory)[0] not in (split(pattern)[0] for pattern in settings.paths):
        skipped.append(loads.directory)
    listing = await discover(
        store,
        settings.paths,
        skipped,
        lambda path: not is_control_file(path) and chosen(path),
        confined=True,
    )
    listing.files |= controls.files
    listing.unreadable |= controls.unreadable
    listing.missing += controls.missing
    listing.outside |= controls.outside
    return listing


def faults_of(settings: AnySource) -> list[str]:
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


async def probe(settings: AnySource) -> str:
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
