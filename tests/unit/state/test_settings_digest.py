"""Digests are stored, and one that changes by accident makes sources read failed files again."""

import pytest

from app.config.root import parse
from app.state.file_state import settings_digest

ACCOUNT = {
    "type": "sftp",
    "host": "sftp.example.com",
    "username": "acme",
    "password": "SECRET",
    "hostKey": "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtm6nK0fyC7mHf0Zt0eXQ0mJ0cM1c3k9m0pVn8qk2Lr",
}
RULES = {
    "columns": [{"name": "id", "type": "int64"}],
    "extraFields": "drop",
    "columnNames": "sql",
    "maxErrorCount": 3,
}
OUTPUT = {"compression": "zstd", "prefix": "in/", "extension": ".x", "maxObjectBytes": "1MiB"}
CSV_OUTPUT = ACCOUNT | RULES | OUTPUT | {"format": "csv", "csv": {"delimiter": ";", "quote": "all"}}
TEXT_OUTPUT = ACCOUNT | OUTPUT | {"format": "bytes", "field": "line", "newlines": "refuse"}
HTTP = RULES | {
    "type": "http",
    "url": "https://example.com/in",
    "headers": {"X-A": "b", "X-C": {"credential": "SECRET"}},
    "maxBatchBytes": "2MiB",
    "compression": "gzip",
}
CSV_INPUT = {
    "format": "csv",
    "delimiter": ";",
    "header": False,
    "quoted": False,
    "emptyRows": "keep",
    "skipLines": 1,
    "encoding": "latin-1",
    "compression": "gzip",
    "addFields": {"file": "path"},
    "prefix": "acme/",
    "recordPrefixes": True,
}
LOADS = {"directory": "ctl", "apiKey": "SECRET", "tables": {"t": RULES | {"destination": "out"}}}
BLOBS = {"format": "blob", "field": "data", "decrypt": {"privateKey": "SECRET"}}


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [
        ({"format": "ndjson"}, ACCOUNT, "0edbe85b:18ddfde5"),
        (CSV_INPUT | RULES, CSV_OUTPUT, "2a62202d:e1a86093"),
        (CSV_INPUT | {"controlFiles": LOADS}, HTTP, "f7f9c529:7595be9b"),
        (BLOBS, TEXT_OUTPUT | {"filePerBatch": True}, "c4d1af0d:3077e572"),
    ],
)
def test_digests_are_those_of_earlier_releases(monkeypatch, source, destination, expected):
    monkeypatch.setenv("SECRET", "hunter2")
    config = parse(
        {
            "destinations": [destination | {"id": "out", "bufferBytes": "64MiB"}],
            "sources": [ACCOUNT | source | {"id": "in", "paths": ["in"], "destination": "out"}],
        }
    )
    digest = settings_digest(config.sources[0], config.destinations)
    assert f"{digest.parsing[:8]}:{digest.checks[:8]}" == expected
