"""After a receiver fails a request, it gets nothing of that file until the retry."""

import json

import pytest

from tests.integration.sources.rig import LONG_AGO, numbered
from tests.support.receiver import Response
from tests.support.service import ndjson

RECORDS = [{"n": str(n), "pad": "x" * 1000} for n in range(3000)]
FILES = {
    "ndjson": ndjson(RECORDS),
    "json": json.dumps(RECORDS),
    "csv": "n,pad\n" + "".join(f"{row['n']},{row['pad']}\n" for row in RECORDS),
}


def answering(rig, statuses):
    """`statuses` has, by `n`, the answer to the first body with that record. Notes the rest."""
    taken = []

    def answer(post):
        records = post.records
        if due := [n for n in statuses if any(record["n"] == n for record in records)]:
            return Response(statuses.pop(due[0]))
        taken.extend(records)
        return Response()

    rig.receiver.usual = answer
    return taken


@pytest.mark.slow
@pytest.mark.parametrize("at", [300, 1500])
@pytest.mark.parametrize("kind", FILES)
async def test_a_refusal_leaves_no_gap_and_a_retry_repeats_nothing(rig, kind, at):
    rig.put("a", FILES[kind])
    rig.destination["maxBatchBytes"] = "100 KiB"
    taken = answering(rig, {str(at): 422})
    run = await rig.pull(format=kind, afterRead="delete")
    assert (run.state, rig.left, at - 100 < len(taken) <= at) == ("failed", ["a"], True)
    assert run.records == run.files[0].records == len(taken)
    rig.destination["maxBatchBytes"] = "200 KiB"
    retry = await rig.pull(format=kind, afterRead="delete")
    assert (rig.left, run.records + retry.records, taken == RECORDS) == ([], len(RECORDS), True)


@pytest.mark.parametrize("mode", ["watch", "tail"])
async def test_an_outage_within_a_batch_repeats_nothing(rig, mode):
    rig.put("a", RECORDS)
    rig.destination["maxBatchBytes"] = "100 KiB"
    taken = answering(rig, {"300": 503, "700": 503, "2500": 503})
    run = await rig.pull(mode=mode)
    assert (run.state, run.records, taken == RECORDS) == ("succeeded", len(RECORDS), True)


async def test_the_next_file_is_not_held_up(rig):
    rig.put("a", RECORDS)
    rig.put("b", numbered(1))
    taken = answering(rig, {"0": 422})
    run = await rig.pull()
    assert (taken, run.records, list(run.errors)) == (numbered(1), 1, ["a"])


@pytest.mark.parametrize("table", ["first", "other"])
async def test_a_control_file_that_is_uploaded_again_goes_on_in_the_same_table(
    rig, monkeypatch, table
):
    def upload_control(name, modified):
        lines = f"uploadFilename=a\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName={name}"
        rig.put("ctl/a.ctl", lines, modified)

    monkeypatch.setenv("API_KEY", "the-key")
    tables = {"first": {}, "other": {}}
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": tables}
    rig.put("a", RECORDS)
    rig.destination["maxBatchBytes"] = "100 KiB"
    taken = answering(rig, {"1500": 422})
    upload_control("first", LONG_AGO)
    assert (await rig.pull(controlFiles=loads)).loads[0].state == "failed"
    in_wrong_table = [] if table == "first" else list(taken)
    upload_control(table, LONG_AGO + 1)
    assert (await rig.pull(controlFiles=loads)).loads[0].state == "loaded"
    assert (len(taken), taken == in_wrong_table + RECORDS) == (len(in_wrong_table) + 3000, True)
