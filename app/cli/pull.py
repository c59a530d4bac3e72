"""`sftpost pull`."""

import argparse
import asyncio
import logging
import time
from contextlib import ExitStack, suppress

import uvloop

from .. import logs
from ..client.display import progress_bar, warn
from ..config.root import Config
from ..config.source import SourceSettings
from ..runtime import Runtime, load_config
from ..sources.source import Source
from ..state.history import RunDetails, StoredRun
from ..units import show_count
from . import add_source_options, stop_signals

_REFRESH_SECS = 0.1
_MAX_LINES = 1000
"""At most this many files are printed, and as many loads and rows. The history has the rest."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument("--again", action="store_true", help="also read what was already read")
    parser.add_argument(
        "--retry", action="store_true", help="try failed files again, from where each stopped"
    )


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    source = config.source(arguments.source)
    destinations = [one for one in config.destinations if one.id in source.destinations]
    config = config.model_copy(update={"sources": [source], "destinations": destinations})
    logs.configure(logging.WARNING)
    return uvloop.run(_pull(config, again=arguments.again, retry=arguments.retry))


async def _pull(config: Config, *, again: bool, retry: bool) -> int:
    started = time.monotonic()
    async with Runtime(config, polling=False) as runtime:
        [source] = runtime.sources.values()
        if again:
            source.forget_files()
        if retry:
            source.retry_failed()
        run = source.new_run("pull")
        task = asyncio.create_task(source.run_once(run))
        for stop in stop_signals():
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
        try:
            await _show_progress(task, source, run.summary)
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        await runtime.shut_down()
        _print_problems(run.summary, source.history.details(run.summary, _MAX_LINES))
        earlier = source.failed_files - run.summary.files_failed - run.summary.loads_failed
    if earlier > 0:
        failed = f"{show_count(earlier, 'file')} failed in earlier runs, and did not change since"
        warn(f"{failed}; to try again, use --retry")
    print(_total(source.settings, run.summary, time.monotonic() - started))
    return 0 if run.summary.state == "succeeded" else 1


async def _show_progress(task: asyncio.Task[None], source: Source, summary: StoredRun) -> None:
    with ExitStack() as stack:
        advance, last_pending = None, 0
        while not (await asyncio.wait([task], timeout=_REFRESH_SECS))[0]:
            pending = source.pending_bytes
            if advance:
                advance(last_pending - pending, summary.records)
            elif pending:
                advance = stack.enter_context(progress_bar(pending))
            last_pending = pending


def _print_problems(summary: StoredRun, details: RunDetails) -> None:
    failures = [f"{file.path}: {file.error}" for file in details.files if file.error]
    failures += [f"{load.control_file}: {load.error}" for load in details.loads if load.error]
    printed = "\n".join(failures)
    for row in details.rejected:
        if (line := f"{row.file}: {row.describe()}") not in printed:
            warn(line)
    for line in filter(None, [*failures, *summary.warnings, summary.error]):
        warn(line)
    if summary.state == "interrupted":
        warn("stopped; the next pull goes on from here")


def _total(source: SourceSettings, summary: StoredRun, seconds: float) -> str:
    files, records = show_count(summary.files_read, "file"), show_count(summary.records, "record")
    parts = [files if source.format == "file" else f"{records} from {files}"]
    for number, noun, outcome in (
        (summary.records_queued, "record", "queued"),
        (summary.records_rejected, "record", "rejected"),
        (summary.files_skipped, "file", "skipped as identical"),
        (summary.files_failed, "file", "failed"),
        (summary.loads_failed, "load", "failed"),
    ):
        parts += [f"{show_count(number, noun)} {outcome}"] if number else []
    return f"{source.id}: {', '.join(parts)}, in {seconds:.1f} s"
