"""The routes that show and manage queues."""

from functools import partial

from fastapi import APIRouter

from .. import logs
from ..config.root import Token
from ..errors import NoQueueError
from ..journal.queue import admin, runs
from ..journal.queue.rows import QueueRow
from ..journal.queue.runs import QueueSpec
from ..journal.queue.status import QueueState
from ..runtime import Runtime
from .auth import check_admin, find, permitted, sees_all_deliveries
from .dependencies import Id, RuntimeDep, TokenDep
from .models import Queues, QueueStatus, as_time
from .openapi import problems

_PROBLEMS = problems(
    401,
    403,
    404,
    409,
    503,
    texts={409: "The destination has no queue.", 503: "The database is down. Retry."},
)

router = APIRouter()


@router.get("/v1/queues", responses=problems(401, 403))
async def list_queues(runtime: RuntimeDep, token: TokenDep) -> Queues:
    """Those that the token may use, also if their destination has left the configuration."""
    await runtime.queues.refresh()
    known = dict.fromkeys(sorted(runtime.queues.specs.keys() | runtime.queues.states.keys()))
    names = permitted("destination", known, token)
    return Queues(queues=[queue_status(runtime, name, token) for name in names])


@router.post("/v1/destinations/{id}/flush", status_code=202, responses=_PROBLEMS)
async def flush_queue(name: Id, runtime: RuntimeDep, token: TokenDep) -> QueueStatus:
    """Starts a run now, and retries failed files. Where there are tokens, it needs an admin's."""
    await runtime.queues.change(partial(runs.flush, spec=_spec(name, runtime, token)))
    logs.info("queue flushed", destination=name, token=token and token.name)
    return queue_status(runtime, name, token)


@router.post("/v1/destinations/{id}/release", status_code=202, responses=_PROBLEMS)
async def release_queue(name: Id, runtime: RuntimeDep, token: TokenDep) -> QueueStatus:
    """Sends what was queued for an earlier host, user or directory to the present one.

    Where there are tokens, it needs an admin's.
    """
    await runtime.queues.change(partial(admin.release, spec=_spec(name, runtime, token)))
    logs.info("queue released", destination=name, token=token and token.name)
    return queue_status(runtime, name, token)


def queue_status(runtime: Runtime, name: str, token: Token | None) -> QueueStatus:
    """As the database last gave it."""
    spec, state = runtime.queues.specs.get(name), runtime.queues.states.get(name)
    state = state or QueueState(QueueRow(0, name))
    now = runtime.journal.now()
    return QueueStatus(
        destination=name,
        deliveries=state.row.deliveries,
        bytes=state.row.bytes,
        limit_bytes=spec and spec.max_bytes,
        oldest_seconds=state.oldest_secs(now),
        overdue_seconds=state.overdue_secs(now),
        next_run=as_time(state.row.next_run or spec.next_run(None, now)) if spec else None,
        stuck_files=state.stuck,
        stranded=state.stranded,
        cause=state.cause,
        detail=state.detail if sees_all_deliveries(token) else None,
    )


def _spec(name: str, runtime: Runtime, token: Token | None) -> QueueSpec:
    find("destination", runtime.destinations, name, token)
    check_admin(token, "manage queues")
    if name not in runtime.queues.specs:
        raise NoQueueError(f"the destination {name} has no queue")
    return runtime.queues.specs[name]
