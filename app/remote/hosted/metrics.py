"""The Prometheus series of the hosted server and its accounts."""

from prometheus_client import Counter, Gauge

from ...metrics import Metrics


class ServerMetrics:
    """What happens before a client has authenticated."""

    def __init__(self, metrics: Metrics) -> None:
        text = "Wrong passwords, and connections whose keys were all refused"
        self.failed_sign_ins = metrics.series(Counter, "hosted_failed_sign_ins", text)
        text = "Connections that were closed because of a limit or allowFrom"
        self.refused_connections = metrics.series(Counter, "hosted_refused_connections", text)
        text = "Connections that have not authenticated yet"
        self.pending_connections = metrics.series(Gauge, "hosted_pending_connections", text)


class AccountMetrics:
    """The series of one hosted source."""

    def __init__(self, metrics: Metrics, source: str) -> None:
        def gauge(name: str, text: str) -> Gauge:
            return metrics.series(Gauge, f"hosted_{name}", text, source=source)

        def counter(name: str, text: str, **labels: str) -> Counter:
            return metrics.series(Counter, f"hosted_{name}", text, source=source, **labels)

        self.sign_ins = counter("sign_ins", "Connections that authenticated")
        self.connections = gauge("connections", "Authenticated connections that are open")
        self.used_bytes = gauge("used_bytes", "What the account's files take")
        self.quota_bytes = gauge("quota_bytes", "The quotaBytes setting")
        self.entries = gauge("entries", "The account's files and folders")
        self.entry_limit = gauge("entry_limit", "How many files and folders it may hold")
        self.no_room = counter("no_room", "Requests refused for the quota, the count or the disk")
        self.uploads = {
            outcome: counter("uploads", "Uploads that ended", outcome=outcome)
            for outcome in ("finished", "broken")
        }
