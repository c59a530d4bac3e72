"""The parameters that FastAPI's routes share."""

from typing import Annotated, TypeVar, cast

from fastapi import Depends, Path, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from ..config.root import Token
from ..destination.request import DisconnectedError
from ..errors import MalformedError
from ..runtime import Runtime

M = TypeVar("M", bound=BaseModel)

_MAX_BODY_BYTES = 1000


async def read_body(request: Request, model: type[M], form: str) -> M:
    """Reads a small JSON body, where FastAPI would read any size. No body counts as `{}`."""
    body = b""
    try:
        async for part in request.stream():
            if len(body := body + part) > _MAX_BODY_BYTES:
                break
        return model.model_validate_json(body or b"{}")
    except ValidationError:
        raise MalformedError(f"the body must be {form}") from None
    except ClientDisconnect:
        raise DisconnectedError from None


async def _runtime(request: Request) -> Runtime:
    return cast("Runtime", request.app.state.runtime)


async def _token(request: Request) -> Token | None:
    return cast("Token | None", request.scope["token"])


RuntimeDep = Annotated[Runtime, Depends(_runtime)]
TokenDep = Annotated[Token | None, Depends(_token)]
Id = Annotated[str, Path(alias="id")]
