"""Layouts through the service: what lands, and what the client is told."""

from tests.support.files import all_files
from tests.support.in_process import landed_paths

FIXED = {
    "format": "fixed",
    "encoding": "windows-1252",
    "compression": "none",
    "prefix": "",
    "columns": [{"name": "who", "width": 3}, {"name": "n", "type": "int64", "width": 2, "pad": 0}],
    "trailer": "T{records:02}{sum.n}\n\x1a",
}


def test_a_named_file_lands_whole_or_not_at_all(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(**FIXED, filePerBatch=True, preamble="{name:5}"))
    too_large = service.post([{"n": 50}] * 2, name="a.dat")
    assert too_large.status_code == 413
    assert "{sum.n} takes 3 bytes" in too_large.text
    assert service.post([{"n": 1}], name="ab.dat").status_code == 422
    assert all_files(mock_sftp.directory) == []
    expected = {
        "a.dat": ([{"who": "Zoë", "n": 7}], b"a.dat\r\nZo\xeb07\r\nT0107\r\n\x1a"),
        "b.dat": ([], b"b.dat\r\nT0000\r\n\x1a"),
    }
    for name, (records, content) in expected.items():
        assert landed_paths(service.post(records, name=name)) == [name]
        assert (mock_sftp.directory / name).read_bytes() == content


def test_a_bad_batch_fails_alone_and_totals_stay_within_their_width(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(**FIXED))
    batches = [[{"who": who, "n": 40}] for who in ("a", "b", "я", "c", "long", "d", "e")]
    answers = service.post_together(batches)
    assert [answer.status_code for answer in answers] == [200, 200, 422, 200, 422, 200, 200]
    files = [path.read_bytes().split(b"\r\n") for path in all_files(mock_sftp.directory)]
    for *lines, trailer, _ in files:
        assert trailer == b"T%02d%02d" % (len(lines), 40 * len(lines))
        assert len(trailer) == 5
    assert sorted(line[:1] for lines in files for line in lines[:-2]) == b"a b c d e".split()
