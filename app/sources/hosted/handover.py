"""Offers an account's finished uploads to its source, each once, and removes them in the end.

A source knows a file by its path. A partner may rename a file while it is read, or upload another
under its name before it is read. So the source lists each upload under `offered_as`, which

- follows the partner's name until the source begins to read the file, and then stays;
- is given to the next upload of that name only when the source has finished with this one;
- changes only between the source's passes, except that it may be taken from a finished file.
"""

import asyncio
import math
from collections.abc import Collection

from ... import logs
from ...remote.hosted import names
from ...remote.hosted.account import HostedAccount
from ...remote.hosted.index import HostedFile, IndexChange
from ...state.history import FileReport, escape_surrogates
from ..context import Clock
from ..exclusions import Exclusions
from ..listing import unclaimed
from ..source import Source, strategy_for
from .progress import UploadProgress
from .view import UploadsView, as_refusal

_TICK_SECS = 0.5
_BACKLOG_TICK_SECS = 0.05
"""While an upload waits for an earlier one of the same name."""
_PAUSE_SECS_PER_FILE = 1e-4
"""About ten times what listing a file takes, so that uploads cannot keep the event loop listing."""
_EXPIRY_INTERVAL_SECS = 3600
_MAX_CHANGED_FILES = 2000
"""For one commit, which holds the account's lock."""


class Handover(UploadsView):
    """The `FileSystem` of a running hosted source. Call `attach` before the source uses it."""

    def __init__(self, account: HostedAccount) -> None:
        super().__init__(account.settings, account.store, account.store.offered)
        self._account = account
        self._settings = account.settings
        self._waiting: set[int] = set()
        """The uploads that could not be offered at the last pass."""
        self._changed = asyncio.Event()
        self._forgets = False
        self._is_marker = Exclusions.of(account.settings).is_marker

    def attach(self, source: Source) -> None:
        self._source = source
        strategy = strategy_for(self._settings)
        self._progress = UploadProgress(self._settings, self._store, source.context, strategy)
        self._store.on_change, self._store.free_space = self._changed.set, self._retire
        source.has_more, source.on_forget = self._offer_waiting, self._forget

    async def connect(self) -> None:
        """Each listing starts with this call."""
        await self._offer_waiting()

    async def remove(self, path: str) -> None:
        async with self._store.lock:
            file = self._file(path)
            with as_refusal(f"removing {path}"):
                await self._store.commit(IndexChange(drop=[file]))
            self._remember_taken(file)

    async def rename(self, old: str, new: str) -> None:
        store, name = self._store, self._name(new)
        async with store.lock:
            file = self._file(old)
            with as_refusal(f"moving {old} to {new}"):
                if unclaimed(self._name(old)) == unclaimed(name):  # the partner never sees a claim
                    await store.commit(IndexChange(put=[file._replace(offered_as=name)]))
                    return
                await store.make_folders(names.split(name)[0])
                if name in store.folders or store.file_at(name):
                    raise FileExistsError(0, "the partner has just used that name")
                done = self._progress.status_of(file) != "failed"
                moved = file._replace(name=name, hidden=None, offered_as=None, done=done)
                await store.commit(IndexChange(put=[moved]))
            self._remember_taken(file)

    async def make_folder(self, path: str) -> None:
        async with self._store.lock:
            with as_refusal(f"making {path}"):
                await self._store.make_folders(self._name(path))

    async def watch(self) -> None:
        """Wakes the source when it has something to do, and expires files. Runs until cancelled."""
        checkpoints, clock = self._source.context.checkpoints, Clock()
        acknowledged, next_expiry = checkpoints.acknowledged, 0.0
        interval = min(_EXPIRY_INTERVAL_SECS, self._settings.keep_days * 86400 / 10)
        while True:
            await clock.sleep(_BACKLOG_TICK_SECS if self._waiting else _TICK_SECS, self._changed)
            has_work = self._changed.is_set()
            self._changed.clear()
            if not checkpoints.is_busy:
                has_work |= acknowledged != checkpoints.acknowledged or checkpoints.has_failed
                acknowledged = checkpoints.acknowledged
            elif self._waiting:  # do not let each of them wait for `fileIntervalSecs`
                for sink in checkpoints.sinks:
                    sink.flush()
            try:
                if self._store.hidden or self._waiting:
                    has_work |= await self._retire()
                if self._store.now() >= next_expiry:
                    next_expiry = self._store.now() + interval
                    has_work |= await self.expire()
            except OSError:
                has_work = True  # the source meets the same error, and reports it
                await asyncio.sleep(_TICK_SECS)
            except Exception as error:  # noqa: BLE001 - uploads must go on waking the source
                logs.bug("could not tidy an account", error, source=self._settings.id)
                await asyncio.sleep(_TICK_SECS)
            if has_work:
                self._source.wake()
            listed = len(self._store.offered.files) + len(self._store.misplaced)
            await asyncio.sleep(listed * _PAUSE_SECS_PER_FILE)

    async def expire(self) -> bool:
        """Applies `keepDays`. Returns whether it removed any file."""
        store, days = self._store, self._settings.keep_days
        cutoff, run = store.now() - days * 86400, self._source.new_run("poll")
        ids = [file.id for file in store.files.values() if file.time <= cutoff]
        try:
            for start in range(0, len(ids), _MAX_CHANGED_FILES):
                await asyncio.sleep(0)  # lets other work in
                async with store.lock:
                    files = filter(None, map(store.files.get, ids[start:][:_MAX_CHANGED_FILES]))
                    old = [f for f in files if f.time <= cutoff and f.id not in store.open_uploads]
                    if not (old := await self._unneeded(old)):
                        continue
                    reports = [self._report(f, f"expired after {days:g} days") for f in old]
                    await store.commit(IndexChange(drop=old))
                for report in reports:
                    run.add_file(report)
            return bool(run.summary.id)
        finally:
            run.release()

    async def _offer_waiting(self) -> bool:
        """Returns whether an upload that had to wait at the last pass is now offered."""
        store, waited = self._store, self._waiting
        with as_refusal(f"updating {store.index.folder}"):
            if self._forgets:
                async with store.lock:
                    again = [
                        file._replace(done=False) for file in store.files.values() if file.done
                    ]
                    await store.commit(IndexChange(put=again))
                self._forgets = False
            async with store.lock:
                await self._retire_locked()
                if offers := self._offers():
                    await store.commit(IndexChange(put=offers))
        return any(file.id in waited and file.offered_as for file in offers)

    def _offers(self) -> list[HostedFile]:
        """Gives each free name to the oldest upload that wants it."""
        store, progress = self._store, self._progress
        files = [
            f for f in map(store.files.__getitem__, store.misplaced) if not progress.is_begun(f)
        ]
        files.sort(key=lambda file: file.time)
        moving, given = {file.id for file in files}, dict[str, HostedFile]()
        changed, self._waiting = [], set()
        # A later control file must not load the earlier upload of a name that is still taken.
        horizon = math.inf
        for file in sorted(files, key=progress.is_control_file):
            holder = store.offered_file(file.name)
            if not holder or holder.id in moving:
                holder = given.get(file.name)
            if holder:
                horizon = min(horizon, holder.hidden or file.time)
            if holder or (file.time > horizon and progress.is_control_file(file)):
                self._waiting.add(file.id)
                changed += [file._replace(offered_as=None)] if file.offered_as else []
            else:
                given[file.name] = file
                changed.append(file._replace(offered_as=file.name))
        return changed

    async def _retire(self) -> bool:
        async with self._store.lock:
            return await self._retire_locked()

    async def _retire_locked(self) -> bool:
        """Deletes hidden files that the source does not need, and stops offering finished ones.

        Returns whether that made room for an upload that waits.
        """
        store, progress = self._store, self._progress
        files = {n: store.files[n] for n in store.hidden if n not in store.open_uploads}
        for file in map(store.files.__getitem__, store.misplaced):
            holder = store.offered_file(file.name)
            if holder and holder.offered_as != holder.name and progress.is_begun(holder):
                files[holder.id] = holder
        if not self._settings.removes_delivered:  # this keeps listings short
            files |= {file.id: file for file in progress.used_up()}
        if not (finished := await self._unneeded(files.values())):
            return False
        dropped = [file for file in finished if file.hidden]
        unread = [f for f in dropped if f.complete and not f.done and not progress.state_of(f)]
        reports = [self._report(file, "was replaced or removed by the partner") for file in unread]
        done = [file._replace(offered_as=None, done=True) for file in finished if not file.hidden]
        await store.commit(IndexChange(put=done, drop=dropped))
        run = self._source.new_run("poll")
        for report in reports:
            if report.error:
                run.add_file(report)
        run.release()
        return bool(dropped or self._waiting)

    async def _unneeded(self, files: Collection[HostedFile]) -> list[HostedFile]:
        needed = await self._progress.needed(files)
        # The source may have begun one meanwhile.
        return [f for f in files if f.id not in needed and not self._progress.is_in_flight(f)]

    def _report(self, file: HostedFile, event: str) -> FileReport:
        status, error = self._progress.status_of(file), None
        if not file.complete:
            error = f"its upload broke off, and it {event}"
        elif status == "failed":
            error = f"it had failed, and {event}"
        elif not (file.done or status == "read" or self._is_marker(names.split(file.name)[1])):
            error = f"it was not delivered, and {event}"
        path = escape_surrogates(f"{self._home.rstrip('/')}/{file.name}")
        return FileReport(path, "removed", file.size, error=error)

    def _remember_taken(self, file: HostedFile) -> None:
        if file.hidden is None:
            self._account.tree.remember_taken(file)
        if self._waiting:
            self._changed.set()

    def _forget(self) -> None:
        self._forgets = True
