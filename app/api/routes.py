"""The routes that FastAPI serves: status, probes, metrics and the runs of sources."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from prometheus_client import generate_latest

from ..config.root import Token
from ..destination.destination import Destination
from ..errors import NotFoundError, ShuttingDownError
from ..runtime.lifecycle import Runtime
from ..sources.source import Source
from ..state.history import StoredRun
from .auth import find, permitted
from .models import (
    Destinations,
    DestinationStatus,
    LastError,
    Probe,
    Run,
    Runs,
    RunSummary,
    Sources,
    SourceStatus,
)
from .openapi import problems

_PAGE_SIZE = 1000
_LARGEST_ID = 2**62

router = APIRouter()


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


async def _token(request: Request) -> Token | None:
    token: Token | None = request.scope["token"]
    return token


RuntimeDep = Annotated[Runtime, Depends(_runtime)]
TokenDep = Annotated[Token | None, Depends(_token)]
Id = Annotated[str, Path(alias="id")]


async def _source(name: Id, runtime: RuntimeDep, token: TokenDep) -> Source:
    return find("source", runtime.sources, name, token)


SourceDep = Annotated[Source, Depends(_source)]


@router.get("/v1/destinations", responses=problems(401, 403))
async def list_destinations(runtime: RuntimeDep, token: TokenDep) -> Destinations:
    """The destinations that the token may use."""
    destinations = permitted("destination", runtime.destinations, token).values()
    return Destinations(destinations=list(map(_destination_status, destinations)))


@router.get("/v1/destinations/{id}", responses=problems(401, 403, 404))
async def get_destination(name: Id, runtime: RuntimeDep, token: TokenDep) -> DestinationStatus:
    return _destination_status(find("destination", runtime.destinations, name, token))


@router.get("/healthz")
async def health() -> Probe:
    """Answers while the process is alive."""
    return Probe(status="ok")


@router.get("/readyz", responses=problems(503))
async def readiness(runtime: RuntimeDep) -> Probe:
    """503 only while draining: one partner's outage must not take a replica out for all."""
    if runtime.draining:
        raise ShuttingDownError("sftpost is shutting down")
    return Probe(status="ready")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(runtime: RuntimeDep) -> Response:
    """Prometheus metrics."""
    content = generate_latest(runtime.metrics.registry)
    return Response(content, media_type="text/plain; version=0.0.4")


@router.get("/v1/sources", responses=problems(401, 403))
async def list_sources(runtime: RuntimeDep, token: TokenDep) -> Sources:
    """The sources that the token may see."""
    sources = permitted("source", runtime.sources, token).values()
    return Sources(sources=list(map(_source_status, sources)))


@router.get("/v1/sources/{id}/runs", responses=problems(400, 401, 403, 404))
async def list_runs(
    source: SourceDep,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    before: Annotated[int | None, Query(ge=1, le=_LARGEST_ID, description="A run's id.")] = None,
) -> Runs:
    """Newest first. A poll that found nothing to do is not a run."""
    return Runs(runs=[_run(source, summary) for summary in source.history.runs(limit, before)])


@router.post("/v1/sources/{id}/runs", status_code=202, responses=problems(401, 403, 404, 503))
async def start_run(source: SourceDep, runtime: RuntimeDep, response: Response) -> Run:
    """Starts one pass over the source. `Location` is where to follow it."""
    if runtime.draining:
        raise ShuttingDownError("sftpost is shutting down; retry")
    summary = source.request_run()
    response.headers["Location"] = f"/v1/sources/{source.settings.id}/runs/{summary.id}"
    return _run(source, summary)


@router.get("/v1/sources/{id}/runs/{run}", responses=problems(400, 401, 403, 404))
async def get_run(
    source: SourceDep,
    run: Annotated[int, Path(ge=1, le=_LARGEST_ID)],
    skip: Annotated[int, Query(ge=0, le=_LARGEST_ID, description="Entries of each list.")] = 0,
) -> Run:
    found = source.history.runs(1, run + 1)
    if not found or found[0].id != run:
        raise NotFoundError(f"the source {source.settings.id} has no run {run}")
    return _run(source, found[0], skip)


def _run(source: Source, summary: StoredRun, skip: int = 0) -> Run:
    details = source.history.details(summary, _PAGE_SIZE, skip)
    lists = {name: list(map(vars, entries)) for name, entries in vars(details).items()}
    return Run.model_validate(asdict(summary) | lists)


def _source_status(source: Source) -> SourceStatus:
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


def _destination_status(destination: Destination) -> DestinationStatus:
    return DestinationStatus.model_validate(asdict(destination.status()), by_name=True)
