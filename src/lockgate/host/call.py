"""One request on its way through: a tool call, a prompt, a read or a completion."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from lockgate.host.catalog import Catalog, Item
from lockgate.host.request import Request
from lockgate.host.runs import Run
from lockgate.host.server import Server
from lockgate.policy.standing import Standing
from lockgate.protocol.errors import LockgateError
from lockgate.protocol.wire import Json
from lockgate.store import Tx


class Refusal(LockgateError):
    """A call that was not let through, for a reason that the model can act on."""


class Outdated(Refusal):
    """The terms on which a call was admitted changed while it waited."""

    def __init__(self) -> None:
        super().__init__(
            "call_outdated",
            "The config or an approval changed while this call waited, so it was not sent.",
            stage="admit",
            remedy="Make the call again.",
        )


class Route(Struct, kw_only=True):
    """Where a request goes."""

    server: Server
    name: str  # The server's own name for the tool or prompt, or its own URI.
    params: Json  # As the server is to get them.
    standing: Standing
    item: Item | None = None  # The approved definition that it goes by, if any.
    text_only: bool = False


class Round(Struct, frozen=True, omit_defaults=True):
    """What a call carries from one round to the next, sealed in its `requestState`."""

    nonce: str = ""
    expires: float = 0
    number: int = 0
    asked: str = ""  # What Lockgate asked: consent, flow or login. Empty: the server asked.
    consent: str = ""  # How consent was given.
    cleared: bool = False  # Whether that consent answered the flow guard.
    sent: bool = False  # Whether the server has had these arguments already.
    state: Any = None  # The server's own state.
    answers: Json | None = None  # For the server, kept while Lockgate asks something.
    replica: str = ""  # Where the call is parked,
    line: str = ""  # and on which connection.

    @property
    def works_once(self) -> bool:
        """Whether it carries a consent, or asks for one."""
        return bool(self.consent) or self.asked in ("consent", "flow")


class Call(Struct):
    request: Request
    catalog: Catalog  # As it was when the call was routed.
    route: Route
    run: Run
    round: Round
    consent: str = ""
    cleared: bool = False
    # What must happen in the transaction of the audit record, before anything is sent.
    spending: list[Callable[[Tx], object]] = field(default_factory=list)
    recorded: bool = False  # Whether that transaction has been committed.
    sent: bool = False

    @property
    def arguments(self) -> Any:
        return self.route.params.get("arguments")

    @property
    def answers(self) -> Json | None:
        """What the caller has answered to the server's questions."""
        return self.round.answers if self.round.asked else self.request.params.get("inputResponses")


FIRST_ROUND = Round()
