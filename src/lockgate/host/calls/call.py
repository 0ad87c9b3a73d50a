"""One request in the pipeline: a tool call, a prompt, a read or a completion."""

import functools
import time
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any

from msgspec import Struct

from lockgate.host.addons.calls import CallHooks
from lockgate.host.calls.runs import Run
from lockgate.host.inventory.catalog import Catalog, Item
from lockgate.host.inventory.server import Server
from lockgate.host.request import Refusal, Request
from lockgate.model.record import Record
from lockgate.net import flight
from lockgate.policy.origins import Source
from lockgate.policy.permissions import Permissions
from lockgate.protocol.wire import Json
from lockgate.store import Tx


class Outdated(Refusal):
    """The terms on which a call was admitted changed while it waited."""

    def __init__(self) -> None:
        super().__init__(
            "call_outdated",
            "The config or an approval changed while this call waited, so it was not sent.",
            remedy="Make the call again.",
        )


class Route(Struct):
    """Where a request goes."""

    server: Server
    name: str  # The server's own name for the tool or prompt, or its own URI.
    params: Json  # As the server is to get them.
    permissions: Permissions
    item: Item | None = None  # The approved definition that it goes by, if any.


class RequestState(Struct, frozen=True, omit_defaults=True):
    """What a call carries from one round to the next, sealed in its `requestState`."""

    nonce: str = ""
    expires: float = 0
    number: int = 0
    asked: str = ""  # What Lockgate asked: consent, flow or login. Empty: the server asked.
    consent: str = ""  # How consent was given.
    cleared: bool = False  # Whether that consent answered the flow guard.
    addon_reason: str = ""  # What addons had that question, or that consent, say.
    sent: bool = False  # Whether the server has had these arguments already.
    server_state: Any = None  # The server's own state.
    answers: Json | None = None  # For the server, kept while Lockgate asks something.
    replica: str = ""  # Where the call is parked,
    connection_id: str = ""  # and on which connection.

    @property
    def works_once(self) -> bool:
        """Whether it carries a consent, or asks for one."""
        return bool(self.consent) or self.asked in ("consent", "flow")


class Stage(IntEnum):
    """How far a call has come. It decides what an error means, and what the record says."""

    ROUTING = auto()
    CHECKING = auto()  # Nothing has happened yet.
    ELSEWHERE = auto()  # Another replica has taken it over, and keeps the record.
    ADMITTED = auto()  # Its intent is recorded and its consent spent. It has not been sent.
    SENT = auto()  # It may have run.
    ANSWERED = auto()


class Call:
    # The pipeline sets these as it goes.
    run: Run
    catalog: Catalog  # As it was when the call was routed.
    route: Route
    round: RequestState
    hooks: CallHooks | None = None  # None unless an addon sees calls.
    addon_reason = ""  # Why addons or rules require consent.
    rule_allows = False  # Whether a rule on its arguments stands in for `policy = "allow"`.
    approvers: tuple[tuple[str, ...], ...] = ()  # For each rule that names some, their groups.

    def __init__(self, request: Request, record: Record) -> None:
        self.request = request
        self.record = record
        self.share = flight.current()
        self.started = time.perf_counter()
        self.stage = Stage.ROUTING
        self.consent = ""  # How it was given.
        self.cleared = False  # Whether that consent answered the flow guard.
        # What must happen in the transaction of the audit record, before anything is sent.
        self.spending: list[Callable[[Tx], object]] = []

    @property
    def sent(self) -> bool:
        return self.stage >= Stage.SENT

    @property
    def needs_commit(self) -> bool:
        """Whether it changes the world or spends a consent, and so must be on disk first."""
        return bool(self.spending) or not self.route.permissions.read_only

    @property
    def committed(self) -> bool:
        return self.stage >= Stage.ADMITTED and self.needs_commit

    @property
    def arguments(self) -> Any:
        return self.route.params.get("arguments")

    @property
    def source(self) -> Source:
        """The call, as a later warning names it."""
        route = self.route
        name = "resources/read" if self.request.method == "resources/read" else route.name
        return source(route.server, name, route.permissions)

    @property
    def answers(self) -> Json | None:
        """What the caller has answered to the server's questions."""
        return self.round.answers if self.round.asked else self.request.params.get("inputResponses")


def source(server: Server, tool: str, permissions: Permissions) -> Source:
    outside = permissions.world != "closed" or "untrusted" in permissions.labels
    return _source(server.key, server.name, tool[:200], outside)


_source = functools.lru_cache(1024)(Source)  # The results of one tool share it.
FIRST_ROUND = RequestState()
