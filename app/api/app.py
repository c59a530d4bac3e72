"""Assembles the ASGI application."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp

from .. import __version__
from ..runtime.lifecycle import Runtime
from . import routes, sources
from .middleware import RequestMiddleware
from .openapi import complete
from .responses import PROBLEM_JSON, problem


def create_app(runtime: Runtime) -> ASGIApp:
    api = _api()
    api.state.runtime = runtime
    # Starlette's own stack would answer an error with a 500 before our middleware sees it.
    handlers: dict[Any, Any] = {HTTPException: _as_problem, RequestValidationError: _as_problem}
    api.middleware_stack = ExceptionMiddleware(AsyncExitStackMiddleware(api.router), handlers)
    return RequestMiddleware(runtime.config, runtime.destinations, api)


def openapi_document() -> dict[str, Any]:
    return _api().openapi()


def _api() -> FastAPI:
    api = FastAPIOffline(
        redoc_url=None,
        title="sftpost",
        version=__version__,
        summary="POST a batch of records; get 200 once its files are on the SFTP server.",
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
    )
    api.include_router(routes.router)
    api.include_router(sources.router)
    complete(api.openapi())
    return api


async def _as_problem(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        answer, headers = problem(error.status_code, error.detail), error.headers
    else:
        answer, headers = problem(400, "a parameter has the wrong form; see /docs"), None
    return JSONResponse(answer.body, answer.status, headers, PROBLEM_JSON)
