"""Logging to stderr: readable on a terminal, JSON lines otherwise."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

_logger = logging.getLogger("sftpost")


def info(message: str, **fields: object) -> None:
    _logger.info(message, extra={"fields": fields})


def warning(message: str, **fields: object) -> None:
    _logger.warning(message, extra={"fields": fields})


def bug(message: str, error: BaseException, **fields: object) -> None:
    """Logs where an unexpected error arose, without its text, which may quote a record."""
    steps = traceback.walk_tb(error.__traceback__)
    frames = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in steps]
    fields |= {"error": type(error).__name__, "trace": frames}
    _logger.error(message, extra={"fields": fields})


def configure(level: int = logging.INFO) -> None:
    # No line shows these, and finding them is a third of the time that a line takes.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    handler = logging.StreamHandler()
    handler.setFormatter(_Readable() if sys.stderr.isatty() else _JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(level)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields: dict[str, object] = getattr(record, "fields", {})
    if record.exc_info and record.exc_info[0]:
        fields = fields | {"error": record.exc_info[0].__name__}
    return {name: value for name, value in fields.items() if value is not None}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(line | _fields(record), default=str)


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Values are quoted, so that a client's text cannot forge a line or send escape codes.
        pairs = [f"{name}={json.dumps(v, default=str)}" for name, v in _fields(record).items()]
        time = self.formatTime(record, "%H:%M:%S")
        return " ".join([time, record.levelname.lower().ljust(7), record.getMessage(), *pairs])
