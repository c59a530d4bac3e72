"""Status, probes and metrics."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response
from prometheus_client import generate_latest

from ..config.root import Token
from ..destination.destination import Destination
from ..errors import ShuttingDownError
from ..runtime.lifecycle import Runtime
from .middleware import find_destination
from .models import Destinations, DestinationStatus, Landed, Probe
from .openapi import batches_operation, problems

router = APIRouter()


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


async def _token(request: Request) -> Token | None:
    token: Token | None = request.scope["token"]
    return token


Running = Annotated[Runtime, Depends(_runtime)]
Caller = Annotated[Token | None, Depends(_token)]
Id = Annotated[str, Path(alias="id")]


@router.post(
    "/v1/destinations/{id}/batches",
    response_model=Landed,
    response_description="Every record is in a closed file under its final name.",
    responses=problems(400, 401, 403, 404, 408, 409, 411, 413, 415, 422, 429, 503),
    openapi_extra=batches_operation(),
)
async def post_batch(name: Id) -> None:
    """Holds its answer until every file that holds the batch has its final name."""
    raise AssertionError("this route only documents what `Front` serves")


@router.get("/v1/destinations", responses=problems(401, 403))
async def list_destinations(runtime: Running, token: Caller) -> Destinations:
    """The destinations that the token may use."""
    reached = [
        name for name in runtime.destinations if not token or token.may_use_destination(name)
    ]
    return Destinations(destinations=[_status(runtime.destinations[name]) for name in reached])


@router.get("/v1/destinations/{id}", responses=problems(401, 403, 404))
async def get_destination(name: Id, runtime: Running, token: Caller) -> DestinationStatus:
    return _status(find_destination(runtime.destinations, name, token))


@router.get("/healthz")
async def health() -> Probe:
    """Answers while the process is alive."""
    return Probe(status="ok")


@router.get("/readyz", responses=problems(503))
async def readiness(runtime: Running) -> Probe:
    """503 only while draining: one partner's outage must not take a replica out for all."""
    if runtime.draining:
        raise ShuttingDownError("sftpost is shutting down")
    return Probe(status="ready")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(runtime: Running) -> Response:
    """Prometheus metrics."""
    content = generate_latest(runtime.metrics.registry)
    return Response(content, media_type="text/plain; version=0.0.4")


def _status(destination: Destination) -> DestinationStatus:
    return DestinationStatus.model_validate(asdict(destination.status()), by_name=True)
