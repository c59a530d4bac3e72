"""Every combination of filters, on each index, against a search in Python."""

import itertools

import pytest

from app.journal import lookup
from app.journal.lookup import Search, find_deliveries
from tests.support.filled_journal import connected, fill

COUNT = 600
COLUMNS = {
    "sender": "n % 2 + n / 300 * 10",
    "key": "CASE WHEN n % 3 = 0 THEN 'key' END",
    "request_id": "'request-' || (n % 5 / 4)",
    "state": "CASE WHEN n % 7 < 3 THEN 'failed' ELSE 'landed' END",
    "path": "'file-' || (n / 10 % 2)",
    "file_state": "CASE WHEN n % 60 = 0 THEN 'absent' ELSE 'landed' END",
}
FILTERS = [
    ("destinations", ["partner-1", "gone"], lambda n: n % 2 == 1),
    ("token", "token-0", lambda n: n < 300),
    ("key", "key", lambda n: n % 3 == 0),
    ("request_id", "request-0", lambda n: n % 5 < 4),
    ("path", "file-0", lambda n: n // 10 % 2 == 0 and n % 60 >= 10),
    ("state", "failed", lambda n: n % 7 < 3),
]


@pytest.mark.parametrize("few", [1, 1000], ids=["common", "rare"])
async def test_each_combination_gives_the_newest_matches(
    journal_settings, start_journal, monkeypatch, few
):
    monkeypatch.setattr(lookup, "_FEW", few)
    journal = await start_journal(journal_settings)
    with connected(journal_settings) as connection:
        ids = fill(connection, COUNT, **COLUMNS)

    for size in range(len(FILTERS) + 1):
        for chosen in itertools.combinations(FILTERS, size):
            values = {name: value for name, value, _ in chosen}
            search = Search(ids[15], ids[525], limit=9, **values)
            found = await journal.database.read(lambda t, s=search: find_deliveries(t, s))
            matches = [n for n in range(525, 14, -1) if all(test(n) for *_, test in chosen)]
            assert matches
            assert [each.delivery.id for each in found] == [ids[n] for n in matches[:9]], values
