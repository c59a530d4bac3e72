"""Reading a source's file with declared columns, and again from each position that it gives."""

import msgspec

from app.decoding.base import Position
from tests.support.source_files import parts_of, reading_for, records_in


def blocks_of(kind, data, name="file", step=2**18, **options):
    reading = reading_for(kind, **options)
    reading.columns = reading.settings.columns
    return parts_of(data, reading, step, name)


def outcome(kind, data, name="file", **options):
    """The good records, and the descriptions of the bad ones."""
    blocks = blocks_of(kind, data, name, **options)
    return records_in(blocks), [row.describe() for block in blocks for row in block.rejected]


def records(kind, data, name="file", **options):
    good, bad = outcome(kind, data, name, **options)
    assert not bad
    return good


def assert_resumes(kind, data, name="file", **options):
    """Other chunks, or a start from any stored position, give the same blocks. Returns them."""

    def summary(blocks):
        filled = (block for block in blocks if block.groups)
        return [(msgspec.json.encode(block.end), records_in([block])) for block in filled]

    blocks = blocks_of(kind, data, name, **options)
    whole = summary(blocks)
    assert len({end for end, _ in whole}) == len(whole) > 1
    assert summary(blocks_of(kind, data, name, step=9973, **options)) == whole
    for index, (end, _) in enumerate(whole, 1):
        resume = msgspec.json.decode(end, type=Position)
        assert summary(blocks_of(kind, data, name, resume=resume, **options)) == whole[index:]
    return blocks
