"""Reading a server's lists page by page, and checking how they are served."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from lockgate.check.report import Report
from lockgate.check.rules import Finding
from lockgate.config.limits import Limits
from lockgate.protocol.errors import METHOD_NOT_FOUND, RpcError, ServerError
from lockgate.protocol.wire import Json, Number
from lockgate.trust.definitions import digest
from lockgate.upstream.connection import Connection

# Each list's method, with its capability, its key in a page, and the field that names an item.
LISTS = {
    "tools/list": ("tools", "tools", "name"),
    "prompts/list": ("prompts", "prompts", "name"),
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
}
GRACE_SECONDS = 50  # Longer than the limit, so that a slow list can still be checked.


async def read_list(
    connection: Connection, method: str, limits: Limits, report: Report
) -> list[Json]:
    """The items that could be read. Whatever went wrong is in the report."""
    capability, key, _ = LISTS[method]
    if connection.handshake.capabilities.get(capability) is None:
        return []
    pages: list[Json] = []
    started = time.monotonic()
    try:
        async with asyncio.timeout(limits.handshake_seconds + GRACE_SECONDS):
            await _walk(connection, method, limits, pages, report)
    except TimeoutError:
        report.add("listing-failed", f"{method} was given up after {len(pages)} pages")
    except (RpcError, ServerError) as error:
        # The capability covers resources and templates, and a server may have only one of them.
        if not (capability == "resources" and error.code == METHOD_NOT_FOUND):
            report.add("listing-failed", f"{method} fails: {error.message}")
    if (seconds := time.monotonic() - started) > limits.handshake_seconds:
        report.add("slow-listing", f"{method} took {seconds:.0f} s")
    if not connection.handshake.legacy:
        report.findings += check_cache_hints(method, pages)
    if len(pages) > 1:
        with contextlib.suppress(RpcError, ServerError):
            await connection.request(method, {"cursor": "not a cursor of yours"})
            report.add("cursor-unchecked", f"{method} answers a made-up cursor with a page")
    return [item for page in pages for item in page[key]]


async def _walk(
    connection: Connection, method: str, limits: Limits, pages: list[Json], report: Report
) -> None:
    _, key, field = LISTS[method]
    params: Json = {}
    cursors: set[str] = set()
    earlier: set[str] = set()
    count = 0
    while True:
        page = await connection.request(method, params)
        if type(items := page.get(key)) is not list or any(type(it) is not dict for it in items):
            return report.add("listing-failed", f"{method} gives no list of objects in `{key}`")
        names = {str(item.get(field)) for item in items}
        if repeated := names & earlier:
            return report.add("paging", f"{method} gives {min(repeated)} on two pages")
        pages.append(page)
        earlier |= names
        count += len(items) or 1
        cursor = page.get("nextCursor")
        if cursor is None or (cursor == "" and connection.handshake.legacy):
            return None
        if type(cursor) is not str or cursor in cursors:
            problem = "twice" if type(cursor) is str else "that is not a string"
            return report.add("paging", f"{method} gives a cursor {problem}")
        if count >= limits.tools_per_server:
            if method != "resources/list":  # Resources are data, of which there can be any number.
                report.add("paging", f"{method} has not ended after {len(pages):,} pages")
            return None
        cursors.add(cursor)
        params = {"cursor": cursor}


def check_cache_hints(method: str, pages: list[Json]) -> Iterator[Finding]:
    lifetimes = (page.get("ttlMs", -1) for page in pages)
    if any(type(it) not in (int, float, Number) or it < 0 for it in lifetimes):
        yield Finding("cache-hints", f"{method} has no `ttlMs` of 0 or more")
    scopes = {str(page.get("cacheScope")) for page in pages}
    if not scopes <= {"public", "private"}:
        yield Finding("cache-hints", f"{method} has no `cacheScope` of public or private")
    elif len(scopes) > 1:
        yield Finding("cache-hints", f"The pages of {method} differ in `cacheScope`")


def check_stability(first: list[Json], again: list[Json], *, whole: bool) -> Iterator[Finding]:
    """Tools may come and go. `whole` is False between eras, which spell definitions differently."""
    before, after = ({str(tool.get("name")): tool for tool in tools} for tools in (first, again))
    kept = [name for name in before if name in after]
    if kept != [name for name in after if name in before]:
        yield Finding("unstable-order", "Two listings give the same tools in different orders")
    for name in kept if whole else ():
        if before[name] != after[name] and digest(before[name]) != digest(after[name]):
            yield Finding("unstable-definition", "It differs between two listings", f"tool:{name}")
