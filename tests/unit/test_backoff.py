"""Retry delays grow to their cap, and differ between replicas."""

from app.backoff import Backoff


def delays(backoff, count):
    return [backoff.next_delay() for _ in range(count)]


def test_delays_grow_to_the_cap_and_start_again_after_a_reset():
    backoff = Backoff(first=1, cap=10, factor=3, jitter=0)
    assert delays(backoff, 5) == [1, 3, 9, 10, 10]
    backoff.reset()
    assert delays(backoff, 2) == [1, 3]


def test_jitter_only_shortens_a_delay():
    sample = delays(Backoff(first=8, cap=8), 100)
    assert all(4 <= delay <= 8 for delay in sample)
    assert len(set(sample)) > 1
