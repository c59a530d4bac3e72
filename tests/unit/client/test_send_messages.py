"""How `send` words the service's errors about a batch from the middle of a file."""

import pytest

from app.client.batch import InputBatch
from app.client.csv_rows import CsvRows
from app.client.report import rejection
from app.errors import MalformedError
from app.remote.http_responses import Rejection
from tests.support.bodies import decode

GOOD = b"id,city\n" + b"1,Bern\n" * 100


def message_for(rows):
    """For a batch of `rows`, which start on line 102."""
    layout = CsvRows([GOOD], {})
    list(layout.batches(lambda: 10_000))  # reads the header
    batch = InputBatch(layout, rows, 102, range(102, 102 + rows.count(b"\n")))
    with pytest.raises(MalformedError) as refused:
        decode(b"".join(layout.body(batch.data)), layout.content_type)
    error = refused.value
    problem = Rejection(error.record, error.field, "malformed", str(error), list(error.hints))
    return rejection("a.csv", batch, problem)


def test_every_line_is_counted_within_the_file_and_every_hint_is_an_option():
    message = message_for(b'2,"Rome\n3,Oslo\n4,Riga\n5,Kyiv"\n')
    assert "a quote on line 102 joins lines 102 to 105 " in message
    assert message.endswith("once --quotes is given")


def test_a_title_is_not_suspected_below_the_first_batch():
    assert message_for(b"2,Rome,x\n3,Oslo\n") == (
        "a.csv, line 102 has 3 cells, not 2; a cell that holds the delimiter needs quotes"
    )
