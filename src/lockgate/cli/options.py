"""The options that many commands take."""

import re
from typing import Annotated

import typer

from lockgate.config.limits import DAY

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY}


def flag(help: str) -> object:
    """An option that is off by default. It has its parameter's name, and no --no- form."""
    return typer.Option(help=help)


def many(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable.")


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Locked = Annotated[bool, flag("Serve only what lockgate.lock holds, on its authority.")]
AsAgent = Annotated[
    str | None, typer.Option("--agent", metavar="NAME", help="Act as this agent of the config.")
]


def duration(text: str) -> int | None:
    """The seconds in a text such as 90d, or None if it is of another form."""
    found = re.fullmatch(r"([0-9]{1,9})([smhd])", text)
    return int(found[1]) * _UNITS[found[2]] if found else None
