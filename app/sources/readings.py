"""Gives each reading of a file its id, and each of its blocks a key.

A key is the id and the block's range. Blocks are cut by content alone, so a reading that resumes
at a saved position has the same keys. Only the last block of a tailed file depends on where the
file ended, so each part of it that is read has an id of its own, stored with that end.
"""

import hashlib
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ..decoding.base import START, Position
from ..errors import ClientError
from ..receipts import BatchKey
from ..state.file_state import Append, FileState, new_reading_id
from ..state.history import escape_surrogates
from .context import SourceContext
from .reader import ChangedError, OpenedFile
from .target import Target


def begin_reading(opened: OpenedFile, target: Target) -> None:
    """Takes the id that is stored, or makes one. `store_reading` must follow before any sending."""
    start, download = opened.start, opened.download
    prefix = _fixed_prefix(target)
    if not opened.is_tailed:
        opened.is_new = not start.reading
        earlier = None if prefix is None else start.prefix
        prefix = prefix if earlier is None else earlier
        opened.start = replace(start, reading=start.reading or new_reading_id(), prefix=prefix)
    elif not opened.append:
        file, opened.is_new = download.file, True
        name, fingerprint = escape_surrogates(file.name), download.fingerprint or b""
        opened.append = Append(new_reading_id(), name, *file.version, fingerprint, prefix)
    if prefix is not None:
        fixed = opened.append.prefix if opened.append else None
        opened.context.prefix = (prefix if fixed is None else fixed).__str__


def store_reading(opened: OpenedFile, context: SourceContext) -> None:
    """The caller must then await `states.sync`."""
    path, states, checkpoints = opened.download.file.path, context.states, context.checkpoints
    if not checkpoints.is_latest(path, opened.known):
        raise ChangedError
    if unfinished := _identical_and_unfinished(opened):
        start = opened.start
        states.save(
            path, unfinished.resumed_in(start.version, start.fingerprint, None, start.table)
        )
        raise ChangedError  # the next pass goes on from its position
    if not opened.is_tailed:
        if not checkpoints.has_checkpoints(path):  # else a replay of appends has stored it
            states.save(path, opened.start)
    elif opened.is_new and opened.append:
        # Keep the saved size and fingerprint, by which the log is found after a rotation.
        if not (saved := states.get(path) if opened.is_resumed else opened.start):
            raise ChangedError
        states.save(path, replace(saved, appends=(*saved.appends, opened.append)))
    opened.known, opened.is_stored = checkpoints.latest(path), True


def key_for(opened: OpenedFile, before: FileState, end: Position) -> BatchKey:
    """The key of the block that follows the position of `before`."""
    start = before.position or START
    # Formats without byte offsets count records, and each file of an archive starts again at 0.
    exact = hashlib.sha256(msgspec.json.encode([start, before.delivered, end])).hexdigest()[:12]
    reading = opened.append.id if opened.append else opened.start.reading
    is_new = opened.is_new and not opened.is_replay
    return BatchKey(f"{reading}:{start.offset}-{end.offset}:{exact}", is_new)


def _identical_and_unfinished(opened: OpenedFile) -> FileState | None:
    """With `skipIdentical`: the state of a file that was uploaded again before it was finished."""
    known, content = opened.known, opened.start.content
    if not (opened.is_new and content and known and known.reading):
        return None
    return known if known.content == content and not known.is_unconfirmed else None


def _fixed_prefix(target: Target) -> str | None:
    """With `recordPrefixes`, a reading keeps one default prefix, as that orders a batch's records.

    A queue takes or refuses a batch as a whole, so the order does not matter there.
    """
    if target.source.record_prefixes and not target.sink.is_queued:
        with suppress(ClientError):  # decoding raises it again, which fails the file
            return target.default_prefix()
    return None
