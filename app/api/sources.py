"""The status of sources, and their runs."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Query, Response

from ..errors import ForbiddenError, NotFoundError, ShuttingDownError
from ..sources.source import Source
from ..state.history import StoredRun
from .models import LastError, Model
from .openapi import problems
from .routes import Caller, Id, Running

PAGE = 1000
_LARGEST_ID = 2**62

router = APIRouter()


class SourceFile(Model):
    path: str
    state: Literal["read", "failed", "interrupted"]
    size: int
    records: int
    """Those that were acknowledged in this run."""
    rejected: int
    error: str | None


class Load(Model):
    control_file: str
    state: Literal["running", "loaded", "failed", "interrupted"]
    table: str | None
    upload_filename: str | None
    run_task_job: str | None
    user_name: str | None
    files: list[str]
    """The files that it names, without those that were already loaded."""
    records: int
    rejected: int
    error: str | None


class RejectedRow(Model):
    file: str
    line: int | None
    record: int | None
    field: str | None
    cause: str
    text: str | None
    """The row's first 2,000 bytes."""


class RunSummary(Model):
    id: int
    trigger: Literal["poll", "request", "pull"]
    state: Literal["running", "succeeded", "failed", "interrupted"]
    started: datetime
    finished: datetime | None
    files_read: int
    files_failed: int
    loads_failed: int
    records: int
    records_rejected: int
    error: str | None
    warnings: list[str]


class Run(RunSummary):
    """Each list holds at most 1,000 entries; `skip` gives more."""

    files: list[SourceFile]
    """Failed files come first."""
    loads: list[Load]
    rejected: list[RejectedRow]


class Runs(Model):
    runs: list[Run]


class SourceStatus(Model):
    id: str
    mode: str
    up: bool
    last_poll: datetime | None
    last_error: LastError | None
    warnings: list[str]
    """Paths that are missing or match no file."""
    pending_bytes: int
    failed_files: int
    """Files on the server now that could not be delivered."""
    last_run: RunSummary | None


class Sources(Model):
    sources: list[SourceStatus]


async def _source(name: Id, runtime: Running, token: Caller) -> Source:
    if name not in runtime.sources:
        known = [other for other in runtime.sources if not token or token.may_use_source(other)]
        raise NotFoundError(f"there is no source {name!r}; there are: {', '.join(known) or 'none'}")
    if token and not token.may_use_source(name):
        raise ForbiddenError(f"the token {token.name} may not use the source {name}")
    return runtime.sources[name]


Named = Annotated[Source, Depends(_source)]


@router.get("/v1/sources", responses=problems(401, 403))
async def list_sources(runtime: Running, token: Caller) -> Sources:
    """The sources that the token may see."""
    reached = [s for name, s in runtime.sources.items() if not token or token.may_use_source(name)]
    return Sources(sources=list(map(_status, reached)))


@router.get("/v1/sources/{id}/runs", responses=problems(400, 401, 403, 404))
async def list_runs(
    source: Named,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    before: Annotated[int | None, Query(ge=1, le=_LARGEST_ID, description="A run's id.")] = None,
) -> Runs:
    """Newest first. A poll that found nothing to do is not a run."""
    return Runs(runs=[_run(source, summary) for summary in source.history.runs(limit, before)])


@router.post("/v1/sources/{id}/runs", status_code=202, responses=problems(401, 403, 404, 503))
async def start_run(source: Named, runtime: Running, response: Response) -> Run:
    """Starts one pass over the source. `Location` is where to follow it."""
    if runtime.draining:
        raise ShuttingDownError("sftpost is shutting down; retry")
    summary = source.request_run()
    response.headers["Location"] = f"/v1/sources/{source.settings.id}/runs/{summary.id}"
    return _run(source, summary)


@router.get("/v1/sources/{id}/runs/{run}", responses=problems(400, 401, 403, 404))
async def get_run(
    source: Named,
    run: Annotated[int, Path(ge=1, le=_LARGEST_ID)],
    skip: Annotated[int, Query(ge=0, le=_LARGEST_ID, description="Entries of each list.")] = 0,
) -> Run:
    found = source.history.runs(1, run + 1)
    if not found or found[0].id != run:
        raise NotFoundError(f"the source {source.settings.id} has no run {run}")
    return _run(source, found[0], skip)


def _run(source: Source, summary: StoredRun, skip: int = 0) -> Run:
    details = source.history.details(summary, PAGE, skip)
    lists = {name: list(map(vars, entries)) for name, entries in vars(details).items()}
    return Run.model_validate(asdict(summary) | lists)


def _status(source: Source) -> SourceStatus:
    status = source.status
    last_run = next(iter(source.history.runs(1)), None)
    return SourceStatus(
        id=source.settings.id,
        mode=source.settings.mode,
        up=status.up,
        last_poll=datetime.fromtimestamp(status.last_poll, UTC) if status.last_poll else None,
        last_error=source.last_error and LastError.model_validate(asdict(source.last_error)),
        warnings=status.warnings,
        pending_bytes=source.pending_bytes,
        failed_files=source.failed_files,
        last_run=last_run and RunSummary.model_validate(asdict(last_run)),
    )
