"""`sftpost pull`."""

import argparse
import asyncio
import gc
import logging
import time
from contextlib import ExitStack

import uvloop

from .. import logs
from ..client.display import Display, display_for
from ..config.root import Config
from ..runtime.lifecycle import Runtime, load_config
from ..sources.pipeline import describe
from ..sources.source import Source
from ..state.history import Details, StoredRun
from ..units import show_count
from . import options

_TICK_SECS = 0.1
_MOST_LINES = 1000
"""Of each kind. The history has the rest."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--again", action="store_true", help="also read what was already read")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    source = options.source_in(config, arguments)
    destinations = [one for one in config.destinations if one.id in source.destinations]
    config = config.model_copy(update={"sources": [source], "destinations": destinations})
    logs.configure(logging.WARNING)
    gc.freeze()  # what start-up made lives for ever, and need not be scanned again
    return uvloop.run(_pull(config, again=arguments.again))


async def _pull(config: Config, *, again: bool) -> int:
    started = time.monotonic()
    async with Runtime(config, polling=False) as runtime:
        [source] = runtime.sources.values()
        if again:
            source.engine.marks.forget_all()
        run = source.new_run("pull")
        work = asyncio.create_task(source.run_once(run))
        for stop in options.stop_signals():
            asyncio.get_running_loop().add_signal_handler(stop, work.cancel)
        await _show_progress(work, source, run.summary)
        await runtime.shut_down()
        _explain(run.summary, source.history.details(run.summary, _MOST_LINES))
        earlier = source.engine.failed_files - run.summary.files_failed - run.summary.loads_failed
    if earlier > 0:
        Display().warn(
            f"{show_count(earlier, 'file')} failed in earlier runs, and did not change since"
        )
    print(_total(source.settings.id, run.summary, time.monotonic() - started))
    return 0 if run.summary.state == "succeeded" else 1


async def _show_progress(work: asyncio.Task[None], source: Source, summary: StoredRun) -> None:
    with ExitStack() as stack:
        display, left = None, 0
        while not (await asyncio.wait([work], timeout=_TICK_SECS))[0]:
            pending = source.pending_bytes
            if display:
                display.advance(left - pending, summary.records)
            elif pending:
                display = stack.enter_context(display_for(pending))
            left = pending


def _explain(summary: StoredRun, details: Details) -> None:
    warn = Display().warn
    failures = [f"{file.path}: {file.error}" for file in details.files if file.error]
    failures += [f"{load.control_file}: {load.error}" for load in details.loads if load.error]
    told = "\n".join(failures)
    for row in details.rejected:
        if (line := f"{row.file}: {describe(row)}") not in told:
            warn(line)
    for line in filter(None, [*failures, *summary.warnings, summary.error]):
        warn(line)
    if summary.state == "interrupted":
        warn("stopped; the next pull goes on from here")


def _total(name: str, summary: StoredRun, seconds: float) -> str:
    parts = [
        f"{show_count(summary.records, 'record')} from {show_count(summary.files_read, 'file')}"
    ]
    for number, noun, fate in (
        (summary.records_rejected, "record", "rejected"),
        (summary.files_failed, "file", "failed"),
        (summary.loads_failed, "load", "failed"),
    ):
        parts += [f"{show_count(number, noun)} {fate}"] if number else []
    return f"{name}: {', '.join(parts)}, in {seconds:.1f} s"
