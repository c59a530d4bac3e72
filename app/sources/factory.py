"""Puts sources together from their settings."""

from collections.abc import Mapping

from ..config.root import Config
from ..metrics import Metrics, SourceMetrics
from ..receipts import Sink
from ..state.settings_digest import settings_digest
from ..state.sqlite import Database
from .clock import Clock
from .source import Source


def build_sources(
    config: Config, sinks: Mapping[str, Sink], database: Database, metrics: Metrics, clock: Clock
) -> dict[str, Source]:
    destinations = {settings.id: settings for settings in config.destinations}
    sources = {}
    for settings in config.sources:
        own_sinks = {name: sinks[name] for name in settings.destinations}
        digest = settings_digest(settings, [destinations[name] for name in own_sinks])
        own_metrics = SourceMetrics(metrics, settings.id)
        sources[settings.id] = Source(settings, own_sinks, digest, database, own_metrics)
    return sources
