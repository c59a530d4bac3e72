"""Assembles the ASGI application."""

from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from .. import __version__
from ..runtime.lifecycle import Runtime
from . import routes
from .middleware import RAW_ROUTES, RequestMiddleware
from .openapi import complete
from .responses import PROBLEM_JSON, problem


def create_app(runtime: Runtime) -> ASGIApp:
    api = _fastapi_app()
    api.state.runtime = runtime
    return RequestMiddleware(runtime.config, runtime.destinations, api)


def openapi_document() -> dict[str, Any]:
    return _fastapi_app().openapi()


def _fastapi_app() -> FastAPI:
    api = FastAPIOffline(
        redoc_url=None,
        title="sftpost",
        version=__version__,
        summary="POST a batch of records; get 200 once its files are on the SFTP server.",
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers={
            HTTPException: _as_problem,
            RequestValidationError: _as_problem,
            Exception: _reraise,
        },
    )
    api.include_router(routes.router)
    raw_paths = {r.path: {r.method.lower(): r.openapi_operation()} for r in RAW_ROUTES}
    complete(api.openapi(), raw_paths)
    return api


async def _as_problem(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        response, headers = problem(error.status_code, error.detail), error.headers
    else:
        response, headers = problem(400, "a parameter has the wrong form; see /docs"), None
    return JSONResponse(response.body, response.status, headers, PROBLEM_JSON)


async def _reraise(_: Request, error: Exception) -> NoReturn:
    """Leaves the error to `RequestMiddleware`. Without this handler, FastAPI would send a 500."""
    raise error
