"""Seeded records in four shapes, and their bodies in each input type."""

import csv
import io
import json
import random
from functools import cache

import pyarrow as pa

POOL_BYTES = 64_000_000
"""Distinct records are made up to this size, so that no compressor sees the same batch twice."""

_WORDS = [
    "order",
    "cart",
    "user",
    "search",
    "view",
    "item",
    "page",
    "click",
    "pay",
    "ship",
    "return",
    "login",
    "mail",
    "price",
    "stock",
]
_CITIES = ["Zürich", "東京", "Αθήνα", "São Paulo", "Москва", "القاهرة", "서울", "Kraków 🌍"]


def _event(rng, n):
    return {
        "id": f"{rng.getrandbits(64):016x}",
        "time": f"2027-01-{n // 86400 + 1:02}T{n // 3600 % 24:02}:{n // 60 % 60:02}:{n % 60:02}Z",
        "level": rng.choice(["info", "info", "info", "warning", "error"]),
        "service": f"{rng.choice(_WORDS)}-api",
        "user": rng.randrange(100_000),
        "method": rng.choice(["GET", "GET", "POST", "PUT"]),
        "path": f"/v1/{rng.choice(_WORDS)}/{rng.randrange(10_000)}",
        "status": rng.choice([200, 200, 200, 201, 404, 500]),
        "millis": round(rng.expovariate(0.02), 2),
        "cached": rng.random() < 0.3,
        "referrer": rng.choice([None, "https://shop.example.com/"]),
        "agent": rng.choice(["Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0", "okhttp/4.12.0"]),
        "message": " ".join(rng.choices(_WORDS, k=6)),
    }


def _narrow(rng, n):
    return {"t": 1_800_000_000 + n, "sensor": f"s{rng.randrange(500)}", "v": round(rng.random(), 3)}


def _wide(rng, n):
    lines = [
        {"sku": f"SKU-{rng.randrange(9999)}", "count": rng.randrange(9), "price": n % 9000 / 100}
        for _ in range(rng.randrange(1, 5))
    ]
    return {
        "order": n,
        "customer": {"id": rng.randrange(10**6), "address": {"zip": f"{rng.randrange(10**5):05}"}},
        "lines": lines,
        **{f"count_{i}": rng.randrange(1000) for i in range(40)},
        **{f"label_{i}": rng.choice([None, *_WORDS]) for i in range(40)},
    }


def _non_ascii(rng, n):
    return {"n": n, "city": rng.choice(_CITIES), "note": " ".join(rng.choices(_CITIES, k=20))}


SHAPES = {"events": _event, "narrow": _narrow, "wide": _wide, "non-ascii": _non_ascii}


@cache
def lines(shape):
    rng = random.Random(shape)
    made, size = [], 0
    while size < POOL_BYTES:
        record = SHAPES[shape](rng, len(made))
        made.append(json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() + b"\n")
        size += len(made[-1])
    return made


def batches(shape, size, prefixes=0):
    """Batches as lists of lines. With `prefixes`, each record names one of that many."""
    pool = lines(shape)[: 5000 * size]
    if prefixes:
        mark = b',"__destination":{"prefix":"tenant-%d/"}}\n'
        pool = [line[:-2] + mark % (n % prefixes) for n, line in enumerate(pool)]
    return [pool[start : start + size] for start in range(0, len(pool) - size + 1, size)]


def _array(batch):
    return b"[%b]" % b",".join(line[:-1] for line in batch)


def _csv(batch):
    records = [json.loads(line) for line in batch]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def _arrow(batch):
    table = pa.Table.from_pylist([json.loads(line) for line in batch])
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


INPUTS = {
    "ndjson": ("application/x-ndjson", b"".join),
    "json": ("application/json", _array),
    "envelope": ("application/json", lambda batch: b'{"records":%b}' % _array(batch)),
    "text": ("text/plain", b"".join),
    "binary": ("application/octet-stream", b"".join),
    "csv": ("text/csv", _csv),
    "arrow": ("application/vnd.apache.arrow.stream", _arrow),
}
