"""Fixed width and windows-1252 beside plain CSV, with the same declared columns."""

import json
import random

from tests.benchmarks.posting import Load, post
from tests.benchmarks.targets import row
from tests.support.files import visible_files

NAMES = ["Müller", "François", "Søren Ågård", "Peña", "Lebœuf", "Smith"]
COLUMNS = [
    {"name": "id", "type": "int64", "width": 10},
    {"name": "customer", "type": "string", "width": 24},
    {"name": "reference", "type": "string", "width": 40},
    {"name": "amount", "type": "decimal(10,2)", "width": 12},
    {"name": "paid", "type": "date", "width": 10},
    {"name": "account", "type": "string", "width": 22},
]


class Payments(Load):
    """Every record has characters outside ASCII, all of which windows-1252 has."""

    def bodies(self):
        rng = random.Random(0)
        return [b"".join(_payment(rng) for _ in range(self.batch)) for _ in range(50)]


def _payment(rng):
    record = {
        "id": rng.randrange(10**9),
        "customer": rng.choice(NAMES),
        "reference": f"Gebühr für März, {rng.randrange(1000)} €",
        "amount": f"{rng.randrange(10**7) / 100:.2f}",
        "paid": f"2027-03-{rng.randrange(1, 32):02}",
        "account": f"DE{rng.randrange(10**20):020}",
    }
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def layouts(rig):
    """Fixed width and windows-1252 against our CSV in UTF-8, uncompressed."""
    plain = _measure(rig, "csv", "utf-8")
    for case in (("csv", "windows-1252"), ("fixed", "utf-8"), ("fixed", "windows-1252")):
        yield row(", ".join(case), "csv, utf-8", _measure(rig, *case), plain, 0.7)


def _measure(rig, format_name, encoding):
    keys = ("name", "type", "width") if format_name == "fixed" else ("name", "type")
    columns = [{key: column[key] for key in keys} for column in COLUMNS]
    settings = {"format": format_name, "columns": columns, "compression": "none"}
    if encoding != "utf-8":
        settings["encoding"] = encoding
    result = post(rig, Payments(settings=settings))
    assert "für März" in visible_files(rig.folder / "inbox")[0].read_text(encoding)
    return result
