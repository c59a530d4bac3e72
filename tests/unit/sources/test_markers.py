"""Whatever the timing of listings and restarts, a marker releases whole files and no others."""

import random
from contextlib import closing

from app.config.arrivals import parse_marker
from app.sources.listing import ListedFile, Listing
from app.sources.markers import MarkerPair, Markers
from app.state.file_state import Version
from app.state.notes import Notes
from app.state.sqlite import StateDatabase

WHOLE = 100


def uploads(seeded):
    """Yields the file and the marker after each step of a partner who uploads one name often."""
    file = marker = None
    for now in range(1000, 1200, 10):
        marker = seeded.choice([marker, marker, None])
        yield file, marker
        for step, size in enumerate([0, 50, WHOLE]):
            yield (file := ListedFile("a", size, now + step)), marker
        if seeded.random() < 0.5:  # the client sets the time that its own copy has
            yield (file := file._replace(modified=now - 500)), marker
        marker = ListedFile("a.done", 0, now + seeded.choice([2, 3]))
        yield file, marker


def listing_of(file, marker):
    return Listing({"a": file} if file else {}, markers={"a.done": marker} if marker else {})


def markers_in(database, source):
    notes = Notes(database, source, "pairs", MarkerPair), Notes(database, source, "listed", Version)
    return Markers(parse_marker("{name}.done"), *notes)


async def test_only_whole_files_are_released(tmp_path):
    with closing(StateDatabase(tmp_path)) as database:
        for seed in range(30):
            seeded, markers, last_marker = random.Random(seed), None, None
            for file, marker in uploads(seeded):
                is_marked, last_marker = marker and marker != last_marker, marker
                if not markers or seeded.random() < 0.1:
                    markers = markers_in(database, str(seed))
                if seeded.random() < 0.5:
                    continue
                if markers.update(listing_of(file, marker), 900):
                    markers.update(listing_of(file, marker), 900)
                if file and (is_marked or file.size < WHOLE):
                    assert markers.releases(file) == (file.size == WHOLE), (seed, file, marker)


async def test_a_listing_from_before_the_marker_was_written_releases_nothing(tmp_path):
    half, whole = ListedFile("a", 50, 1000), ListedFile("a", WHOLE, 1001)
    marker = ListedFile("a.done", 0, 1002)
    with closing(StateDatabase(tmp_path)) as database:
        markers = markers_in(database, "in")
        assert markers.update(listing_of(half, marker), 0)
        assert not markers.releases(half)
        assert not markers.update(listing_of(whole, marker), 0)
        assert markers.releases(whole)
