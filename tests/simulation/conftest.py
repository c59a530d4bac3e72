"""Spares the simulations most garbage collections, which took 8% of their time."""

import gc

import pytest


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk the libraries too


@pytest.fixture(autouse=True)
def _collect_less_often():
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*usual)
