"""Puts a destination together from its settings."""

from ..config.destination import SftpDestination
from ..metrics import DestinationMetrics, Metrics
from ..threads import offload
from .destination import Destination
from .health import Health
from .sftp_lander import SftpLander, dialler


def build_destination(settings: SftpDestination, metrics: Metrics) -> Destination:
    health = Health(settings.id, DestinationMetrics(metrics, settings.id))
    lander = SftpLander(settings, health, dialler(settings, health), offload)
    return Destination(settings, lander, health, offload)
