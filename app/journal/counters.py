"""The counters behind `{seq}` and `{daySeq}`."""

from typing import Any

from sqlalchemy import bindparam, case

from .schema import counters
from .sql import Sql, Transaction, number


def next_number(transaction: Transaction, destination: str, day: str = "", least: int = 1) -> int:
    """Each day has its own row, so replicas that disagree on the date still repeat no number."""
    transaction.lock()
    [(value,)] = transaction.fetch(_increase, name=destination, date=day, least=least)
    return int(value)


def _increase(sql: Sql) -> Any:
    least = number("least")
    statement = sql.insert(counters).values(
        destination=bindparam("name"), day=bindparam("date"), value=least
    )
    value = case((counters.c.value < least, least), else_=counters.c.value + 1)
    keys = ["destination", "day"]
    return statement.on_conflict_do_update(index_elements=keys, set_={"value": value}).returning(
        counters.c.value
    )
