"""The parameters that FastAPI's routes share."""

import json
import re
from typing import Annotated, TypeVar, cast

from fastapi import Depends, Path, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from ..config.root import Token
from ..destination.request import DisconnectedError
from ..errors import MalformedError
from ..runtime import Runtime
from .models import RunRequest

M = TypeVar("M", bound=BaseModel)

_MAX_BODY_BYTES = 1000


async def read_small_body(request: Request) -> bytes:
    """Stops once it has more than `_MAX_BODY_BYTES`, where FastAPI would read any size."""
    body = b""
    try:
        async for part in request.stream():
            if len(body := body + part) > _MAX_BODY_BYTES:
                break
    except ClientDisconnect:
        raise DisconnectedError from None
    return body


async def read_body(request: Request, model: type[M], form: str) -> M:
    try:
        return model.model_validate_json(await read_small_body(request))
    except ValidationError:
        raise MalformedError(f"the body must be {form}") from None


async def asks_for_retry(request: Request) -> bool:
    """Ignores a body that is not about `retry`, as a scheduler or webhook may send any."""
    body = await read_small_body(request)
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):  # refuse retry=true, and JSON whose quotes a shell took
        given = {"retry": None} if re.match(rb"\W*retry\b", body) else {}
    try:
        return isinstance(given, dict) and RunRequest.model_validate(given).retry
    except ValidationError:
        raise MalformedError('to retry failed files, send the JSON {"retry": true}') from None


async def _runtime(request: Request) -> Runtime:
    return cast("Runtime", request.app.state.runtime)


async def _token(request: Request) -> Token | None:
    return cast("Token | None", request.scope["token"])


RuntimeDep = Annotated[Runtime, Depends(_runtime)]
TokenDep = Annotated[Token | None, Depends(_token)]
Id = Annotated[str, Path(alias="id")]
