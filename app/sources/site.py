"""A source's server: connecting to it, listing it, and proving that both work."""

from ..config.source import AnySource, MoveTo, SourceSettings
from ..remote.filesystem import FileSystem
from ..remote.sftp.sftp_fs import SftpFileSystem
from .discovery import discover
from .glob import split
from .listing import Listing
from .loads.control_file import is_control_file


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
