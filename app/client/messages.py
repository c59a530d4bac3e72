"""Turns what the service says of a request into what its sender needs to hear of a file."""

import re
import shlex
from collections.abc import Iterable

from ..errors import Hint
from ..remote.http_responses import Rejection, Reply
from .batch import InputBatch
from .http import describe

_OPTIONS = {
    ("header", "absent"): "use --no-header",
    ("header", "present"): "leave --no-header out",
    ("quoted", "false"): "use --no-quotes",
    ("quoted", "true"): "--quotes is given",
    ("skipLines", None): "--skip-lines",
}
_ABOUT_RECORDS = (400, 413, 422)
_REMEDIES = {
    401: "set SFTPOST_TOKEN to a token that the service knows",
    404: "check the destination's name and --url",
}


def with_options(text: str, hints: Iterable[Hint]) -> str:
    """Words each hint in `text` as an option of `send`, in place of a Content-Type parameter."""
    for hint in hints:
        name = "skip-lines" if hint.parameter == "skipLines" else hint.parameter
        usual = f"use --{name} {shlex.quote(hint.value or 'NAME')}"
        text = text.replace(hint.text, _OPTIONS.get((hint.parameter, hint.value), usual))
    return text


def _without_title_hint(detail: str, hints: Iterable[Hint]) -> str:
    """Drops the clause that advises `skipLines`."""
    for hint in hints:
        before, found, after = detail.rpartition(hint.text)
        if found and hint.parameter == "skipLines":
            detail = before.rpartition("; ")[0] + after
    return detail


def rejection(label: str, batch: InputBatch, fault: Rejection) -> str:
    def in_file(match: re.Match[str]) -> str:
        below_head = int(match[0]) - batch.layout.head_lines
        return str(batch.line + below_head - 1) if below_head > 0 else match[0]

    # A refusal's detail starts with the record's number in the batch; a rejection's does not.
    field = "" if fault.field is None else f"field {fault.field!r}"
    place = [] if fault.record is None else [f"record {fault.record}"]
    detail = fault.detail.removeprefix(", ".join(filter(None, [*place, field])) + ": ")
    if batch.span.start > 1:  # the service took the batch's first row for the file's
        detail = _without_title_hint(detail, fault.hints)
    detail = with_options(re.sub(r"(?<=\bline )\d{1,12}\b", in_file, detail), fault.hints)
    where = batch.describe(fault.record)
    if detail.startswith(f"{where} "):
        return f"{label}, {detail}"
    return f"{', '.join(filter(None, [label, where, field]))}: {detail}"


def refusal(label: str, batch: InputBatch, reply: Reply) -> str:
    if reply.status in _ABOUT_RECORDS and reply.parsed.detail:
        return rejection(label, batch, reply.parsed)
    if reply.status in _ABOUT_RECORDS:
        return f"{label}, {batch.describe(None)}: {describe(reply)}"
    if reply.status < 400:
        return f"the answer, {reply}, is not sftpost's, and redirects are not followed; check --url"
    return "; ".join(filter(None, [describe(reply), _REMEDIES.get(reply.status)]))
