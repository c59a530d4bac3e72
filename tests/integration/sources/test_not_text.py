"""A file that is not text of the stated kind fails and stays on the server."""

import gzip
import io
import tarfile

import pytest

from app.config.root import parse
from app.sources.inspection import sample

TABLE = b"id,amount\n1,20\n2,300\n"
ARMOR = b"-----BEGIN PGP MESSAGE-----\n\nhF4DAAAAAAAAAAASAQdA\n-----END PGP MESSAGE-----\n"


def tar_gz():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("orders.csv"))
    return gzip.compress(file.getvalue())


@pytest.mark.parametrize(
    ("name", "data", "settings", "cause"),
    [
        ("a.csv", TABLE, {"format": "csv", "encoding": "utf-16-le"}, "encoding: utf-8"),
        ("a.asc", ARMOR, {"format": "csv"}, "set decrypt"),
        ("a.gz", tar_gz(), {"format": "text"}, "tar archive"),
        ("a.csv", b'{"id":1}', {"format": "csv"}, "JSON"),
    ],
    ids=["charset", "armor", "tar", "json"],
)
async def test_it_is_neither_delivered_nor_deleted(rig, name, data, settings, cause):
    rig.put(name, data)
    run = await rig.pull(afterRead="delete", maxErrorCount=1000, **settings)
    assert (run.state, rig.records, rig.left) == ("failed", [], [name])
    assert cause in run.errors[name]


async def test_schema_takes_a_rounded_code_for_text(rig):
    rig.put("a.csv", "code,ratio\n4.00638E+12,1.5E-07\n12,2.5E+03\n")
    found = await sample(parse(rig.config(format="csv")).sources[0])
    assert found.columns == {"code": "string", "ratio": "float64"}
