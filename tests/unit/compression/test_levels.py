import gzip
import json
import random

import pytest
import zstandard

from app.compression.writing import compressor_factory
from tests.support.sample_records import SHAPES


def packed(new_compressor, data):
    stream = new_compressor()
    return stream.compress(data) + stream.finish()


def records(shape, count):
    rng = random.Random(1)
    lines = (json.dumps(SHAPES[shape](rng, n), ensure_ascii=False) for n in range(count))
    return "\n".join(lines).encode()


@pytest.mark.parametrize("shape", SHAPES)
def test_default_files_stay_near_the_size_that_gzip_makes(shape):
    data, new_compressor = records(shape, 4000), compressor_factory("gzip", None)
    for _ in ("before a sample", "after it"):
        file = packed(new_compressor, data)
        assert gzip.decompress(file) == data
        assert len(file) <= 1.25 * len(gzip.compress(data, 6))


def test_the_fastest_level_is_taken_where_it_costs_little():
    data, new_compressor = records("narrow", 4000), compressor_factory("gzip", None)
    first, second = packed(new_compressor, data), packed(new_compressor, data)
    assert first != second == packed(compressor_factory("gzip", 1), data)


def test_zstd_files_stay_near_the_usual_size_when_values_repeat_far_apart():
    rng = random.Random(1)
    sessions = [rng.randbytes(60).hex().encode() for _ in range(5000)]
    data = b"".join(
        b'{"id":%d,"session":"%b"}\n' % (n, rng.choice(sessions)) for n in range(30_000)
    )
    file = packed(compressor_factory("zstd", None), data)
    assert zstandard.get_frame_parameters(file).has_checksum
    assert zstandard.decompress(file, len(data)) == data
    assert len(file) <= 1.25 * len(zstandard.compress(data, 3))
