"""The parts of the OpenAPI document that FastAPI cannot see in the routes."""

from typing import Any

from pydantic import TypeAdapter

from ..decoding.registry import BY_MEDIA_TYPE
from .models import Landed, Problem, Queued
from .request import ENCODINGS, MAX_KEY_LENGTH
from .responses import PROBLEM_JSON

_SCHEMAS = "#/components/schemas/"
_DESCRIPTIONS = {
    400: "The body is malformed, cut off, or unlike its digest.",
    401: "The token is missing or unknown.",
    403: "The token, or the web page, may not do this.",
    404: "There is no such destination or source, or it takes the other call.",
    408: "The body stopped arriving.",
    409: "A file with that name exists, or the delivery with this key was cancelled.",
    411: "The request has neither Content-Length nor a chunked body.",
    413: "The batch or file is past a limit.",
    415: "The media type, charset or encoding is not supported.",
    422: "The destination cannot take a record, the prefix or the name.",
    429: "There is no room in the buffer, the spool or the queue. Retry.",
    503: "The data could not land, or the service is stopping. Retry.",
}
_Headers = dict[str, tuple[str, dict[str, Any]]]
_HEADERS: _Headers = {
    "Prefer": ("`wait=N` shortens the hold to answer within N seconds.", {"examples": ["wait=0"]}),
    "X-Destination-Prefix": ("The prefix of records that carry none, in UTF-8.", {}),
    "X-Record-Type": ("Keeps kinds of record in separate Parquet, Avro and CSV files.", {}),
    "X-File-Name": ("The file's exact name, on a destination with filePerBatch.", {}),
    "Idempotency-Key": (
        "With it, the data lands once however often it is sent.",
        {"maxLength": MAX_KEY_LENGTH},
    ),
    "Content-Encoding": ("How the body is compressed.", {"enum": ["identity", *ENCODINGS]}),
}
_FILE_HEADERS: _Headers = {
    "Content-Digest": ("`sha-256=:BASE64:`, as in RFC 9530. Another body gets a 400.", {}),
    "Idempotency-Key": _HEADERS["Idempotency-Key"],
    "X-Destination-Prefix": ("In place of the destination's prefix, in UTF-8.", {}),
    "X-File-Name": ("In place of the path's last part, and of fileName.", {}),
    "X-Record-Type": ("The value of {recordType} in templates.", {}),
}
_REPLAYED = {
    "description": "Sent if this is the outcome of an earlier request with the same key.",
    "schema": {"type": "string", "enum": ["true"]},
}
_ID_PARAMETER = {"name": "id", "in": "path", "required": True}
_EXAMPLE = [{"id": 1, "event": "sign-up"}, {"id": 2, "event": "purchase"}]


def problems(*statuses: int, texts: dict[int, str] = _DESCRIPTIONS) -> dict[int | str, Any]:
    """A route's error responses. `texts` replaces some of the usual descriptions."""
    content = {PROBLEM_JSON: {"schema": {"$ref": _SCHEMAS + "Problem"}}}
    retry = {"headers": {"Retry-After": {"schema": {"type": "integer"}, "required": True}}}
    return {
        status: {"description": (_DESCRIPTIONS | texts)[status], "content": content}
        | (retry if status in (429, 503) else {})
        for status in statuses
    }


def _batches_operation() -> dict[str, Any]:
    record = {"type": "object"}
    json_body = {"anyOf": [{"type": "array", "items": record}, record]}
    content: dict[str, Any] = {"application/json": {"schema": json_body, "example": _EXAMPLE}}
    for media_type, decoder in BY_MEDIA_TYPE.items():
        binary = {"format": "binary"} if decoder.is_binary else {}
        content.setdefault(media_type, {"schema": {"type": "string"} | binary})
    return _operation("Post Batch", "batch", _HEADERS, content)


def _files_operation() -> dict[str, Any]:
    content = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    operation = _operation("Put File", "file", _FILE_HEADERS, content)
    path = {"name": "path", "description": "The file's name, after any folders."}
    operation["parameters"].insert(1, _ID_PARAMETER | path | {"schema": {"type": "string"}})
    return operation


def _operation(title: str, what: str, headers: _Headers, content: dict[str, Any]) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "header", "description": text, "schema": {"type": "string"} | more}
        for name, (text, more) in headers.items()
    ]
    landed = {
        "description": f"All of the {what} is in a closed file under its final name.",
        "content": {"application/json": {"schema": {"$ref": _SCHEMAS + "Landed"}}},
        "headers": {"Idempotent-Replayed": _REPLAYED},
    }
    queued = {
        "description": f"The {what} is stored in a queue, and will land later.",
        "content": {"application/json": {"schema": {"$ref": _SCHEMAS + "Queued"}}},
        "headers": {"Idempotent-Replayed": _REPLAYED, "Location": {"schema": {"type": "string"}}},
    }
    failed = problems(400, 401, 403, 404, 408, 409, 411, 413, 415, 422, 429, 503)
    return {
        "summary": title,
        "description": f"Holds its response until the {what} has landed, unless it is queued.",
        "operationId": title.lower().replace(" ", "_"),
        "parameters": [_ID_PARAMETER | {"schema": {"type": "string", "title": "Id"}}, *parameters],
        "responses": {"200": landed, "202": queued}
        | {str(status): failed[status] for status in failed},
        "requestBody": {"content": content},
    }


def complete(document: dict[str, Any]) -> None:
    """Adds the routes of batches and files, and the bearer scheme. Removes FastAPI's own 422."""
    document["paths"] = {
        "/v1/destinations/{id}/batches": {"post": _batches_operation()},
        "/v1/destinations/{id}/files/{path}": {"put": _files_operation()},
    } | document["paths"]
    shared = TypeAdapter(Problem | Landed | Queued).json_schema(ref_template=_SCHEMAS + "{model}")
    components = document["components"]
    components["schemas"] = dict(sorted((components["schemas"] | shared["$defs"]).items()))
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if path.startswith("/v1"):
                operation["security"] = [{"token": []}, {}]
            if "HTTPValidationError" in str(operation["responses"].get("422")):
                del operation["responses"]["422"]
