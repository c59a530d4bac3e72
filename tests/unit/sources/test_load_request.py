"""What the history keeps of a control file."""

from app.sources.loads import ControlKey, LoadRequest


def test_a_long_value_is_cut_after_the_key_has_been_taken_out():
    request = LoadRequest(b"runTaskJob=" + b"x" * 295 + b"the-secret" + b"y" * 60_000, "the-secret")
    assert request.redacted(ControlKey.JOB) == "x" * 295 + "[key]..."
