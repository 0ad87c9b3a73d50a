"""`lockgate search`: looking through the registries."""

from typing import Annotated

import typer

from lockgate.cli import output
from lockgate.cli.discover import describe, finder_of, finish
from lockgate.cli.options import AsJson
from lockgate.cli.runtime import open_core
from lockgate.model.candidate import Candidate, Source
from lockgate.protocol.wire import Json


async def search(
    words: Annotated[list[str], typer.Argument(metavar="WORDS...")],
    limit: Annotated[int, typer.Option(min=1, help="The most results from each registry.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Search the registries of the config, or else the official one.

    One of the words must be in a server's name; the others may be in its title or description.

    Examples:
      lockgate search postgres
      lockgate search github issues --json
    """
    if not (words := " ".join(words).split()):
        raise typer.BadParameter("give a word to search for")
    async with open_core() as core:
        with output.progress("Searching"):
            found = await finder_of(core).search(words, limit)
    listings: dict[Source, list[Candidate]] = {}
    for way in found.candidates:
        listings.setdefault(way.sources[0], []).append(way)
    if as_json:
        output.document([_report(ways) for ways in listings.values()])
    elif listings:
        output.table(("name", "version", "via", "description"), map(_row, listings.values()))
        output.note("Add one with `lockgate add NAME`.")
    elif not found.errors:
        output.note("No listing matches.")
    finish(found)


def _report(ways: list[Candidate]) -> Json:
    reports = [describe(way) for way in ways]
    shared = {
        key: reports[0][key] for key in ("name", "version", "description", "notes", "sources")
    }
    own = ("via", "endpoint", "entry", "inputs", "problem")
    return shared | {"ways": [{key: report[key] for key in own} for report in reports]}


def _row(ways: list[Candidate]) -> list[output.Cell]:
    first = ways[0]
    via = ", ".join(dict.fromkeys(way.via for way in ways if way.form))
    remarks = first.notes if via else (f"unusable: {first.problem}",)
    about = "".join(f"({remark}) " for remark in remarks) + first.description
    return [first.name, first.version or None, via or None, (about, "yellow" if remarks else "")]
