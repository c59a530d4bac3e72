"""Builds the parts, owns their tasks, and shuts them down."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Self

from .config.load import load
from .config.root import Config
from .destination.building import build_destination
from .errors import ConfigError
from .formats.output import Output
from .metrics import Metrics
from .remote import ssh

_TIME_TO_ANSWER = 0.5
"""The end of `shutdownSecs` that is kept for telling callers that their batches did not land."""


def load_config(path: Path) -> Config:
    """Loads the file, and also checks what its credentials hold."""
    config = load(path)
    faults = []
    for index, settings in enumerate(config.destinations):
        if settings.type != "sftp":
            continue
        found = ssh.key_faults(settings)
        try:
            Output(settings)
        except ConfigError as error:
            found += error.faults
        faults += [f"destinations[{index}].{fault}" for fault in found]
    if faults:
        raise ConfigError(*faults)
    return config


class Runtime:
    """Use as `async with`, inside the event loop."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.metrics = Metrics()
        self.destinations = {s.id: build_destination(s, self.metrics) for s in config.destinations}
        self.draining = False

    async def __aenter__(self) -> Self:
        for destination in self.destinations.values():
            destination.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shut_down()

    async def shut_down(self) -> None:
        """Lands what it can within `shutdownSecs`, and fails the rest."""
        if self.draining:
            return
        self.draining = True
        destinations = self.destinations.values()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.shutdown_secs - _TIME_TO_ANSWER):
                await asyncio.gather(*(destination.drain() for destination in destinations))
        await asyncio.gather(*(destination.stop() for destination in destinations))
