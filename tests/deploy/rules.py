"""The chart's alerts, by name."""

import yaml

from tests.deploy.chart import CHART

RULE_FILES = sorted(CHART.glob("files/*alerts.yaml"))
RULES = {
    rule["alert"]: rule
    for file in RULE_FILES
    for group in yaml.safe_load(file.read_text())["groups"]
    for rule in group["rules"]
}
