"""Lockgate's own log as one JSON object a line, for `serve --json-logs`."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from datetime import UTC, datetime


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


@contextlib.contextmanager
def json_logs() -> Iterator[None]:
    """Send every logger's records to stderr as JSON, the libraries' too."""
    root, ours = logging.getLogger(), logging.getLogger("lockgate")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    plain, ours.handlers = ours.handlers, []
    root.addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        root.removeHandler(handler)
        ours.handlers = plain
