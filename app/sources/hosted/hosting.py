"""Starts and stops what hosted sources need: their accounts, and the server."""

from collections.abc import Iterator, Mapping

from ...config.hosted import HostedSource
from ...config.root import Config
from ...config.source import AnySource
from ...errors import SftpostError
from ...metrics import Metrics
from ...remote.filesystem import FileSystem
from ...remote.hosted import names
from ...remote.hosted.account import HostedAccount, account_errors
from ...remote.hosted.host_key import fingerprint, host_key_errors
from ...remote.hosted.server import HostedServer
from ...tasks import TaskSet
from ..context import Clock
from ..listing import components, split
from ..source import Source, filesystem_for
from .handover import Handover


class Hosting:
    """Does nothing if no source is hosted."""

    def __init__(self, config: Config, metrics: Metrics, clock: Clock) -> None:
        self.accounts = {s.id: HostedAccount(s, metrics, clock.time) for s in _hosted(config)}
        self.server = HostedServer([*self.accounts.values()], metrics) if self.accounts else None
        self.handovers = {name: Handover(account) for name, account in self.accounts.items()}
        self._config = config
        self._tasks = TaskSet()

    def filesystem_for(self, settings: AnySource) -> FileSystem:
        return self.handovers.get(settings.id) or filesystem_for(settings)

    async def start(self, sources: Mapping[str, Source], *, serving: bool) -> None:
        """The sources hold their locks in `stateDir` by now. Only `serving` opens the port."""
        for name, account in self.accounts.items():
            handover = self.handovers[name]
            handover.attach(sources[name])
            try:
                await _open(account)
                if not serving:
                    await handover.expire()
            except OSError as error:
                reason = f"{account.settings.folder} cannot be used: {error.strerror}"
                raise SftpostError(f"source {name}: {reason}") from None
        if self.server and serving:
            await self.server.start(self._config.server, self._config.state_dir)
            for handover in self.handovers.values():
                self._tasks.start(handover.watch())

    async def stop(self) -> None:
        """Takes no more uploads. The sources can still read."""
        if self.server:
            await self.server.stop()
        await self._tasks.cancel_and_wait()

    async def aclose(self) -> None:
        await self.stop()
        for account in self.accounts.values():
            await account.store.aclose()


def hosting_errors(config: Config) -> list[str]:
    """Checks the keys and passwords, which `app.config` cannot parse."""
    return host_key_errors(config.server) + [
        f"sources[{index}].{message}"
        for index, source in enumerate(config.sources)
        if isinstance(source, HostedSource)
        for message in account_errors(source)
    ]


def describe_server(config: Config) -> str:
    """A line for `sftpost check`. It makes the host key if there is none yet."""
    server = config.server
    key = fingerprint(server, config.state_dir)
    return f"serve listens on {server.host} port {server.port}, with the host key {key}"


def _hosted(config: Config) -> list[HostedSource]:
    return [source for source in config.sources if isinstance(source, HostedSource)]


async def _open(account: HostedAccount) -> None:
    await account.store.open()
    async with account.store.lock:
        for path in _named_folders(account.settings):
            folder = names.name_in(account.settings.home, path)
            if not account.store.file_at(folder):
                await account.store.make_folders(folder)
                account.tree.fixed_folders.add(folder)


def _named_folders(settings: HostedSource) -> Iterator[str]:
    """The folders that the partner is to upload to."""
    if settings.control_files:
        yield split(settings.control_files.directory)[0]
    for pattern in settings.paths:
        root = split(pattern)[0]
        folder, last = names.split(names.name_in(settings.home, root))
        # A path without a wildcard may name a file. One with an extension is taken to.
        is_file = components(root) == components(pattern) and "." in last and pattern[-1] != "/"
        yield folder if is_file else root
