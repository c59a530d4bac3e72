"""The parameters that FastAPI's routes share."""

from typing import Annotated, cast

from fastapi import Depends, Path, Request

from ..config.root import Token
from ..runtime import Runtime


async def _runtime(request: Request) -> Runtime:
    return cast("Runtime", request.app.state.runtime)


async def _token(request: Request) -> Token | None:
    return cast("Token | None", request.scope["token"])


RuntimeDep = Annotated[Runtime, Depends(_runtime)]
TokenDep = Annotated[Token | None, Depends(_token)]
Id = Annotated[str, Path(alias="id")]
