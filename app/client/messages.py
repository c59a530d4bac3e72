"""Words the service's errors for a user of `send`: with the file's lines and `send`'s options."""

import re
import shlex
from collections.abc import Iterable

from ..errors import ClientError, Hint
from ..remote.http_responses import HttpResponse, Rejection
from .batch import InputBatch
from .http import describe

_OPTIONS = {
    ("header", "absent"): "use --no-header",
    ("header", "present"): "leave --no-header out",
    ("quoted", "false"): "use --no-quotes",
    ("quoted", "true"): "--quotes is given",
    ("skipLines", None): "--skip-lines",
}
_LINE_NUMBERS = re.compile(r"\b(?:line \d{1,12}|lines \d{1,12} to \d{1,12})\b")
_ABOUT_RECORDS = (400, 413, 422)
_STATUS_HINTS = {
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
    """Drops the clause, from its semicolon, that advises `skipLines`."""
    for hint in hints:
        before, found, after = detail.rpartition(hint.text)
        if found and hint.parameter == "skipLines":
            detail = before.rpartition("; ")[0] + after
    return detail


def _with_file_lines(detail: str, batch: InputBatch) -> str:
    """Renumbers `line N` and `lines N to M`, which the service counts within the request body."""

    def in_file(number: re.Match[str]) -> str:
        below_head = int(number[0]) - batch.layout.head_lines
        return str(batch.line + below_head - 1) if below_head > 0 else number[0]

    return _LINE_NUMBERS.sub(lambda words: re.sub(r"\d+", in_file, words[0]), detail)


def rejection(label: str, batch: InputBatch, problem: Rejection) -> str:
    """Says where in the file `label` a bad record is, and what is wrong with it."""
    # Drop the record's number within the batch, with which a refused batch's detail starts.
    prefix = str(ClientError("", record=problem.record, field=problem.field))
    detail = problem.detail.removeprefix(prefix)
    if batch.span.start > 1:  # only a file's first batch can start with a title
        detail = _without_title_hint(detail, problem.hints)
    detail = with_options(_with_file_lines(detail, batch), problem.hints)
    field = "" if problem.field is None else f"field {problem.field!r}"
    where = batch.describe(problem.record)
    if detail.startswith(f"{where} "):
        return f"{label}, {detail}"
    return f"{', '.join(filter(None, [label, where, field]))}: {detail}"


def refusal(label: str, batch: InputBatch, response: HttpResponse) -> str:
    """Says why the service refused a whole batch."""
    if response.status in _ABOUT_RECORDS and response.parsed.detail:
        return rejection(label, batch, response.parsed)
    if response.status in _ABOUT_RECORDS:
        return f"{label}, {batch.describe(None)}: {describe(response)}"
    if response.status < 400:
        return (
            f"the answer, {response}, is not sftpost's, and redirects are not followed; check --url"
        )
    return "; ".join(filter(None, [describe(response), _STATUS_HINTS.get(response.status)]))
