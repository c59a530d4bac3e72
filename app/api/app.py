"""The ASGI application, and FastAPI's routes: status, probes, metrics and the runs of sources."""

from dataclasses import asdict
from typing import Annotated, NoReturn, cast

from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from .. import __version__
from ..config.root import Token
from ..destination.destination import Destination
from ..errors import NotFoundError, ShuttingDownError
from ..runtime import Runtime
from ..sources.source import Source
from ..state.history import StoredRun
from . import deliveries, queued_deliveries, queues
from .auth import find, permitted, sees_all_deliveries
from .dependencies import Id, RuntimeDep, TokenDep, asks_for_retry
from .middleware import RequestMiddleware
from .models import (
    Destinations,
    DestinationStatus,
    Probe,
    Run,
    RunRequest,
    Runs,
    Sources,
    SourceStatus,
)
from .openapi import complete, problems
from .responses import PROBLEM_JSON, problem

_PAGE_SIZE = 1000
_LARGEST_ID = 2**62

router = APIRouter()


def create_app(runtime: Runtime) -> ASGIApp:
    api = fastapi_app()
    api.state.runtime = runtime
    return RequestMiddleware(runtime.config, runtime.destinations, api)


def fastapi_app() -> FastAPI:
    api = FastAPIOffline(
        redoc_url=None,
        title="sftpost",
        version=__version__,
        summary="Send records or a file; get 200 once they are on the partner's server.",
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers={
            HTTPException: _as_problem,
            RequestValidationError: _as_problem,
            Exception: _reraise,
        },
    )
    api.include_router(router)
    for module in (deliveries, queued_deliveries, queues):
        api.include_router(module.router)
    complete(api.openapi())
    return api


async def _as_problem(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        response, headers = problem(error.status_code, error.detail), error.headers
    else:
        first = cast("RequestValidationError", error).errors()[0]
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        response, headers = problem(400, f"{first['loc'][-1]}: {reason}; see /docs"), None
    return JSONResponse(response.body, response.status, headers, PROBLEM_JSON)


async def _reraise(_: Request, error: Exception) -> NoReturn:
    """Leaves the error to `RequestMiddleware`. Without this handler, FastAPI would send a 500."""
    raise error


async def _source(name: Id, runtime: RuntimeDep, token: TokenDep) -> Source:
    return find("source", runtime.sources, name, token)


SourceDep = Annotated[Source, Depends(_source)]


@router.get("/v1/destinations", responses=problems(401, 403))
async def list_destinations(runtime: RuntimeDep, token: TokenDep) -> Destinations:
    """The destinations that the token may use."""
    await runtime.queues.refresh()
    destinations = permitted("destination", runtime.destinations, token).values()
    statuses = [_destination_status(destination, runtime, token) for destination in destinations]
    return Destinations(destinations=statuses, journal=runtime.journal.status())


@router.get("/v1/destinations/{id}", responses=problems(401, 403, 404))
async def get_destination(name: Id, runtime: RuntimeDep, token: TokenDep) -> DestinationStatus:
    destination = find("destination", runtime.destinations, name, token)
    await runtime.queues.refresh()
    return _destination_status(destination, runtime, token)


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
    await runtime.queues.refresh()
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


@router.post(
    "/v1/sources/{id}/runs",
    status_code=202,
    responses=problems(400, 401, 403, 404, 503),
    openapi_extra={
        "requestBody": {"content": {"application/json": {"schema": RunRequest.model_json_schema()}}}
    },
)
async def start_run(
    source: SourceDep, runtime: RuntimeDep, request: Request, response: Response
) -> Run:
    """Starts one pass over the source. `Location` is where to follow it."""
    retry = await asks_for_retry(request)
    if runtime.draining:
        raise ShuttingDownError("sftpost is shutting down; retry")
    summary = source.request_run(retry=retry)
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


def _destination_status(
    destination: Destination, runtime: Runtime, token: Token | None
) -> DestinationStatus:
    status, monitor = destination.status(with_file_names=sees_all_deliveries(token)), runtime.queues
    has_queue = status.id in monitor.specs or status.id in monitor.states
    queue = queues.queue_status(runtime, status.id, token) if has_queue else None
    members = asdict(status) | {"journal": runtime.journal.status(), "queue": queue}
    return DestinationStatus.model_validate(members)


def _run(source: Source, summary: StoredRun, skip: int = 0) -> Run:
    details = source.history.details(summary, _PAGE_SIZE, skip)
    return Run.model_validate(vars(summary) | vars(details))


def _source_status(source: Source) -> SourceStatus:
    late_since = source.timetable.late_since
    return SourceStatus(
        id=source.settings.id,
        mode=source.settings.mode,
        up=source.status.up,
        last_poll=source.status.last_poll or None,
        last_error=source.last_error,
        warnings=source.status.warnings,
        pending_bytes=source.pending_bytes,
        failed_files=source.failed_files,
        awaiting_marker=source.status.awaiting_marker,
        last_file=source.timetable.last_file,
        late=late_since is not None,
        late_since=late_since,
        next_poll=source.timetable.next_poll,
        last_run=next(iter(source.history.runs(1)), None),
    )
