"""Turns what the service says of a request into what its sender needs to hear of a file."""

import re
import shlex

from ..decoding.csv.dialect import QUOTES_ON
from ..remote.http_responses import Rejection, Reply
from .batch import InputBatch
from .http import describe

_PARAMETER = re.compile(r"add `; (\w+)=\"?([^`]*?)\"?` to Content-Type")
_TITLE_GUESS = re.compile(
    r"; if (?:line \d+ is the real header.*? to Content-Type|a title .*? skipLines)"
)
_OPTIONS = {
    "header=absent": "use --no-header",
    "header=present": "leave --no-header out",
    "quoted=false": "use --no-quotes",
}
_ABOUT_RECORDS = (400, 413, 422)
_REMEDIES = {
    401: "set SFTPOST_TOKEN to a token that the service knows",
    404: "check the destination's name and --url",
}


def with_options(text: str) -> str:
    """Words a remedy as this command's option, rather than a Content-Type parameter."""

    def option(match: re.Match[str]) -> str:
        name = match[1].replace("skipLines", "skip-lines")
        return _OPTIONS.get(f"{name}={match[2]}", f"use --{name} {shlex.quote(match[2])}")

    text = _PARAMETER.sub(option, text).replace(QUOTES_ON, "--quotes is given")
    return text.replace("skipLines", "--skip-lines")


def rejection(label: str, batch: InputBatch, fault: Rejection) -> str:
    def in_file(match: re.Match[str]) -> str:
        below_head = int(match[0]) - batch.layout.head_lines
        return str(batch.line + below_head - 1) if below_head > 0 else match[0]

    # A refusal's detail starts with the record's number in the batch; a rejection's does not.
    field = "" if fault.field is None else f"field {fault.field!r}"
    place = [] if fault.record is None else [f"record {fault.record}"]
    detail = fault.detail.removeprefix(", ".join(filter(None, [*place, field])) + ": ")
    if batch.span.start > 1:  # the service took the batch's first row for the file's
        detail = _TITLE_GUESS.sub("", detail)
    detail = with_options(re.sub(r"(?<=\bline )\d{1,12}\b", in_file, detail))
    where = batch.describe(fault.record)
    if detail.startswith(f"{where} "):
        return f"{label}, {detail}"
    return f"{', '.join(filter(None, [label, where, field]))}: {detail}"


def refusal(label: str, batch: InputBatch, reply: Reply) -> str:
    if reply.status in _ABOUT_RECORDS and reply.verdict.detail:
        return rejection(label, batch, reply.verdict)
    if reply.status in _ABOUT_RECORDS:
        return f"{label}, {batch.describe(None)}: {describe(reply)}"
    if reply.status < 400:
        return f"the answer, {reply}, is not sftpost's, and redirects are not followed; check --url"
    return "; ".join(filter(None, [describe(reply), _REMEDIES.get(reply.status)]))
