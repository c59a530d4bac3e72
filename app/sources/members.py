"""Opens a source's archive, and chooses the files in it that `members` names."""

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import chain

from ..compression.archives import Member, tar_members, zip_members
from ..compression.reading import decompress
from ..decoding.base import ReadContext
from ..decoding.streams import as_file, spooled
from ..decoding.text_check import SAMPLE_BYTES, signature_of
from ..decoding.text_input import first_block
from ..errors import MalformedError, TooLargeError
from .listing import Glob, components

ARCHIVES = ("zip", "tar")
_MAX_MEMBERS = 100_000
_TAR_CODECS = ("gzip", "bzip2", "xz", "zstd", "lz4", "snappy")


def chosen_members(
    chunks: Iterable[bytes], kind: str, context: ReadContext
) -> Generator[tuple[int, Member], None, None]:
    """Each with its index among all members, which a change of `members` does not alter.

    Raises if there is none, as the archive would otherwise count as delivered and may be deleted.
    """
    pattern = (context.settings.members or "*").lower()
    glob = Glob(components(pattern if "/" in pattern else f"**/{pattern}"))
    chosen: set[int] = set()
    first_name = None
    with closing(_zip(chunks, context) if kind == "zip" else _tar(chunks)) as members:
        for index, member in enumerate(members):
            if index >= _MAX_MEMBERS:
                raise TooLargeError(f"the {kind} archive holds more than {_MAX_MEMBERS} files")
            first_name = first_name or member.name
            if not glob.matches(member.name.lower()):
                continue
            if member.is_hard_link:
                if hash(member.name) in chosen:  # it was named twice on tar's command line
                    continue
                reason = f"the tar archive holds {member.name!r} as a hard link, without content"
                raise MalformedError(f"{reason}; make it with --hard-dereference")
            if hash(member.name) in chosen:  # `tar --update` appends a file's new version
                reason = f"the {kind} archive holds two files named {member.name!r}; keep one"
                raise MalformedError(reason)
            chosen.add(hash(member.name))
            yield index, member
    if first_name is None:
        raise MalformedError(f"the {kind} archive holds 0 files")
    if not chosen:
        reason = f"members matches no file in the {kind} archive, whose first is {first_name!r}"
        raise MalformedError(reason)


def _zip(chunks: Iterable[bytes], context: ReadContext) -> Generator[Member, None, None]:
    with spooled(chunks, context.spool) as file:
        yield from zip_members(file)


def _tar(chunks: Iterable[bytes]) -> Generator[Member, None, None]:
    """Like `tar` itself, this goes by the first bytes and not by the name to find the codec."""
    rest = iter(chunks)
    top = first_block(rest, SAMPLE_BYTES)
    source = as_file(chain([top], rest))
    if (codec := signature_of(top)) in _TAR_CODECS:
        source = as_file(decompress(codec, source))
    return tar_members(source)
