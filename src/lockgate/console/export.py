"""Audit records as a file. In a spreadsheet, every cell stays text."""

import csv
import io
import re
from typing import Any

from lockgate.model.record import Record, as_document
from lockgate.protocol import wire
from lockgate.protocol.text import one_line

# The byte order mark tells Excel that this is UTF-8.
CSV_HEAD = ("\ufeff" + ",".join(Record.__struct_fields__) + "\r\n").encode()
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # The last four are the full-width forms.
# A quote may end them, as in JSON: no formula has one right after a word.
_PLAIN_WORDS = re.compile(r' *[-+@][\w.,]*\w(?: [\w.,]*\w)*(?:".*|[ .,]*)')


def csv_row(record: Record) -> bytes:
    cells = map(_cell, as_document(record).values())
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode()


def json_line(record: Record) -> bytes:
    return wire.dumps(as_document(record)) + b"\n"


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = one_line((value if type(value) is str else wire.text(value)).replace("\n", " "))
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after each. There,
    # a sign before plain words can run nothing, and a mark would change the text for everyone.
    first, *rest = text.split(";")
    parts = (it if _PLAIN_WORDS.fullmatch(it) else _as_text(it) for it in rest)
    return ";".join((_as_text(first), *parts))


def _as_text(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_FORMULA) else text
