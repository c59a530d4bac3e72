"""promtool's unit tests of the alerts: each fires on its symptom, and no other does."""

import json
import re
import subprocess

import pytest

from tests.deploy.rules import RULE_FILES, RULES
from tests.support.manual import page
from tests.support.programs import require

A, B, READER = 'job="sftpost",instance="a"', 'job="sftpost",instance="b"', 'job="sftpost-sources"'
TO_A, TO_B, FROM = f'{A},destination="d"', f'{B},destination="d"', f'{READER},source="s"'
QUEUE_A, QUEUE_B = f'{A},destination="q"', f'{B},destination="q"'

# Three hours, a sample a minute. A lone number stands still.
HEALTHY = {
    f"up{{{A}}}": 1,
    f"up{{{B}}}": 1,
    f"up{{{READER}}}": 1,
    f"process_start_time_seconds{{{A}}}": "1x170 2x10",
    f"sftpost_destination_up{{{TO_A}}}": "1x177 0x2",
    f'sftpost_failures_total{{{TO_A},cause="connection"}}': "0+1x180",
    f'sftpost_batches_total{{{TO_A},outcome="landed"}}': "0+100x180",
    f'sftpost_batches_total{{{TO_A},outcome="failed"}}': "0+1x180",
    f"sftpost_stalls_total{{{TO_A}}}": "0x170 1x10",
    f"sftpost_buffer_bytes{{{TO_A}}}": 50,
    f"sftpost_buffer_limit_bytes{{{TO_A}}}": 100,
    f"sftpost_spool_bytes{{{TO_A}}}": 50,
    f"sftpost_spool_limit_bytes{{{TO_A}}}": 100,
    f"sftpost_orphaned_temp_files{{{TO_A}}}": "0x150 1x30",
    f"sftpost_journal_up{{{A}}}": "1x178 0x1",
    f"sftpost_journal_full{{{A}}}": "1x60 0x120",
    f"sftpost_journal_missed_deliveries_total{{{TO_A}}}": 5,
    f"sftpost_journal_takeovers_total{{{A}}}": "0x160 1x10 2x10",
    f'sftpost_journal_commit_seconds_bucket{{{A},le="0.5"}}': "0+95x180",
    f'sftpost_journal_commit_seconds_bucket{{{A},le="1.0"}}': "0+100x180",
    f'sftpost_journal_commit_seconds_bucket{{{A},le="+Inf"}}': "0+100x180",
    f"sftpost_unconfirmed_deliveries{{{TO_A}}}": "0x177 1x2",
    f"sftpost_destination_up{{{QUEUE_A}}}": "1x140 0x40",
    f"sftpost_queue_oldest_seconds{{{QUEUE_A}}}": 200_000,
    f"sftpost_queue_overdue_seconds{{{QUEUE_A}}}": "0x140 0+60x40",
    f"sftpost_queue_stuck_files{{{QUEUE_A}}}": "0x175 1x5",
    f"sftpost_queue_stranded{{{QUEUE_A}}}": 0,
    f'sftpost_queue_stranded{{{READER},destination="q"}}': 1,
    f"sftpost_queue_bytes{{{QUEUE_A}}}": 50,
    f"sftpost_queue_limit_bytes{{{QUEUE_A}}}": 100,
    f"sftpost_hosted_used_bytes{{{FROM}}}": 80,
    f"sftpost_hosted_quota_bytes{{{FROM}}}": 100,
    f"sftpost_hosted_entries{{{FROM}}}": 80,
    f"sftpost_hosted_entry_limit{{{FROM}}}": 100,
    f"sftpost_hosted_no_room_total{{{FROM}}}": "0x60 1x120",
    f"sftpost_source_up{{{FROM}}}": 1,
    f'sftpost_source_files_total{{{FROM},outcome="failed"}}': 1,
    f"sftpost_source_failed_files{{{FROM}}}": "1x60 0x120",
    f"sftpost_source_late{{{FROM}}}": "1x170 0x10",
    f"sftpost_source_pending_bytes{{{FROM}}}": 1000,
    f"sftpost_source_records_total{{{FROM}}}": "0+10x180",
}
RISING, GONE = "0+50x180", "1x60 stale"

SYMPTOMS = [
    ("SftpostNoReplicas", {f"up{{{A}}}": GONE, f"up{{{B}}}": GONE}),
    ("SftpostReplicaDown", {f"up{{{B}}}": 0}),
    ("SftpostRestarting", {f"process_start_time_seconds{{{A}}}": "1x170 2 3 4x8"}),
    ("SftpostDestinationDown", {f"sftpost_destination_up{{{TO_B}}}": 0}),
    ("SftpostDestinationRefuses", {f'sftpost_failures_total{{{TO_A},cause="sign_in"}}': RISING}),
    ("SftpostBatchesFailing", {f'sftpost_batches_total{{{TO_A},outcome="failed"}}': RISING}),
    ("SftpostDataRefused", {f'sftpost_batches_total{{{TO_A},outcome="refused"}}': RISING}),
    ("SftpostDataRefused", {f"sftpost_records_rejected_total{{{TO_A}}}": RISING}),
    ("SftpostStalls", {f"sftpost_stalls_total{{{TO_A}}}": RISING}),
    ("SftpostBufferFull", {f"sftpost_buffer_bytes{{{TO_A}}}": 90}),
    ("SftpostSpoolFull", {f"sftpost_spool_bytes{{{TO_A}}}": 90}),
    ("SftpostOrphans", {f"sftpost_orphaned_temp_files{{{to}}}": 2 for to in (TO_A, TO_B)}),
    ("SftpostPossibleDuplicates", {f"sftpost_possible_duplicate_records_total{{{TO_A}}}": RISING}),
    ("SftpostJournalDown", {f"sftpost_journal_up{{{B}}}": 0}),
    ("SftpostJournalMissed", {f"sftpost_journal_missed_deliveries_total{{{TO_A}}}": RISING}),
    # Each key that expires makes room for a moment.
    ("SftpostJournalFull", {f"sftpost_journal_full{{{A}}}": "0x177 1 0 0"}),
    ("SftpostJournalSlow", {f'sftpost_journal_commit_seconds_bucket{{{A},le="0.5"}}': RISING}),
    ("SftpostTakeovers", {f"sftpost_journal_takeovers_total{{{B}}}": "0x170 1x10"}),
    (
        "SftpostUnconfirmedDeliveries",
        {f"sftpost_unconfirmed_deliveries{{{to}}}": 1 for to in (TO_A, TO_B)},
    ),
    (
        "SftpostQueueOverdue",
        {f"sftpost_queue_overdue_seconds{{{to}}}": RISING for to in (QUEUE_A, QUEUE_B)},
    ),
    ("SftpostQueueStuck", {f"sftpost_queue_stuck_files{{{QUEUE_A}}}": 1}),
    ("SftpostQueueStranded", {f"sftpost_queue_stranded{{{QUEUE_A}}}": 1}),
    ("SftpostQueueFull", {f"sftpost_queue_bytes{{{QUEUE_A}}}": 90}),
    ("SftpostSourcesNotRunning", {f"up{{{READER}}}": GONE}),
    ("SftpostSourceDown", {f"sftpost_source_up{{{FROM}}}": 0}),
    (
        "SftpostSourceFileFailed",
        {
            f'sftpost_source_files_total{{{FROM},outcome="failed"}}': RISING,
            f"sftpost_source_failed_files{{{FROM}}}": 1,
        },
    ),
    # onFailure has moved the files away.
    ("SftpostSourceFileFailed", {f'sftpost_source_files_total{{{FROM},outcome="failed"}}': RISING}),
    ("SftpostSourceLate", {f"sftpost_source_late{{{FROM}}}": "0x179 1"}),
    # The file failed hours ago, and is still there.
    ("SftpostSourceFileFailed", {f"sftpost_source_failed_files{{{FROM}}}": 1}),
    # The file failed before the first scrape.
    (
        "SftpostSourceFileFailed",
        {f'sftpost_source_files_total{{{FROM},outcome="failed"}}': "_x170 1x10"},
    ),
    ("SftpostAccountFull", {f"sftpost_hosted_used_bytes{{{FROM}}}": 95}),
    ("SftpostAccountFull", {f"sftpost_hosted_entries{{{FROM}}}": 95}),
    ("SftpostAccountFull", {f"sftpost_hosted_no_room_total{{{FROM}}}": "0x160 1x20"}),
    ("SftpostSourceStuck", {f"sftpost_source_records_total{{{FROM}}}": 10}),
]


def assert_firing(names, series, folder):
    inputs = [
        {"series": name, "values": values if isinstance(values, str) else f"{values}x180"}
        for name, values in series.items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "3h",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
    }
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    file = folder / "case.json"
    file.write_text(json.dumps({"rule_files": list(map(str, RULE_FILES)), "tests": [case]}))
    subprocess.run([require("promtool", "prometheus"), "test", "rules", file], check=True)


def test_promtool_accepts_the_rules():
    promtool = require("promtool", "prometheus")
    subprocess.run([promtool, "check", "rules", "--lint-fatal", *RULE_FILES], check=True)


def test_passing_troubles_raise_no_alert(tmp_path):
    assert_firing([], HEALTHY, tmp_path)


@pytest.mark.parametrize(("alert", "symptom"), SYMPTOMS, ids=[name for name, _ in SYMPTOMS])
def test_a_symptom_fires_its_alert_once_and_no_other(alert, symptom, tmp_path):
    assert_firing([alert], HEALTHY | symptom, tmp_path)


def test_every_alert_has_a_symptom_here_and_a_section_in_the_runbook():
    assert {name for name, _ in SYMPTOMS} == set(RULES)
    assert set(re.findall(r"(?m)^## (Sftpost\w+)$", page("runbook.md"))) == set(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
