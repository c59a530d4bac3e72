"""Sentences that tell an operator what to do about a server's refusal."""

import posixpath

from ... import paths
from ...config.destination import DirectoryDestination, ServerDestination
from ...errors import Cause, RemoteError
from ...remote.refusals import RemoteNotFoundError, RemotePermissionError

_REFUSALS = (Cause.SERVER, Cause.PERMISSION)
NAME_MAY_BE_TAKEN = "A file of that name may exist, but the account may not look"
TEMPORARY_FILE_TAKEN = (
    "If the partner collects hidden files too, set tempDirectory; if the server takes a file "
    "when it is closed, set rename: false"
)


class Hints:
    """Adds to an error the hint that fits a destination's settings. Paths are as in `Upload`."""

    def __init__(self, settings: ServerDestination, directory: str) -> None:
        self._settings = settings
        self._directory = directory
        self._is_local = isinstance(settings, DirectoryDestination)
        self._where = "" if self._is_local else " on the server"
        self.cannot_rename = "If the server cannot rename, set rename: false"
        if settings.temp_directory:
            self.cannot_rename = (
                "Check that tempDirectory is on the same disk as directory. If the server cannot "
                "rename, remove tempDirectory and set rename: false"
            )

    def for_path(self, error: RemoteError, path: str) -> RemoteError:
        if isinstance(error, RemoteNotFoundError):
            setting = "tempDirectory" if path.startswith("/") else "directory"
            folder = posixpath.dirname(path) if path.startswith("/") else self._directory
            return error.with_hint(f"Create {setting}{self._where}: {folder}")
        if not isinstance(error, RemotePermissionError):
            return error
        name, extension = posixpath.basename(path), self._settings.temp_extension
        if self._settings.temp_directory and paths.is_temporary_name(name, extension):
            allowed = "create and rename files in tempDirectory"
        else:
            allowed = "create files and folders in directory and rename files there"
        return error.with_hint(f"Check that the user may {allowed}")

    def for_write(self, error: RemoteError, path: str) -> RemoteError:
        if self._settings.file_mode and "fileMode" in str(error) and error.cause in _REFUSALS:
            return error.with_hint(
                "If the server sets no permissions, remove fileMode", permanent=True
            )
        if error.cause is Cause.SERVER:
            owner = "disk" if self._is_local else "server"
            return error.with_hint(f"Check the {owner}'s free space and quota")
        return self.for_path(error, path)

    def for_mkdir(self, error: RemoteError, folder: str) -> RemoteError:
        if _is_within(self._settings.temp_directory, folder):
            return error.with_hint(f"Create tempDirectory{self._where}")
        control = self._settings.control_file
        if control and _is_within(control.directory, folder):
            return error.with_hint(f"Create controlFile.directory{self._where}, or correct it")
        hint = 'If the account may not make folders, set prefix: ""'
        return self.for_path(error, folder).with_hint(hint)


def _is_within(folder: str | None, ancestor: str) -> bool:
    return folder is not None and f"{folder}/".startswith(f"{ancestor}/")
