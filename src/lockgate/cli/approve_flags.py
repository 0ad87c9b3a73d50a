"""What a review may do without asking. `yes` alone accepts nothing that looks like an attack."""

from dataclasses import dataclass, field
from typing import Annotated

import typer

from lockgate.cli.options import flag
from lockgate.host.admin.locking import Choice
from lockgate.host.inventory.server import Server
from lockgate.model.pin import ApprovedLevel
from lockgate.protocol.errors import TrustError
from lockgate.protocol.text import command
from lockgate.trust import hints

PASS_YES = "Read the above, then pass --yes."

Newest = Annotated[bool, flag("Also take releases of the last days.")]
Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Ask nothing. What trips a hint stays held.")
]
AcceptHints = Annotated[bool, flag("Also approve what trips a hint.")]
AllowScripts = Annotated[bool, flag("Run install scripts and builds, in the sandbox.")]


@dataclass(frozen=True)
class Flags:
    yes: bool = False
    named: bool = False  # Whether the person named the servers.
    restricted: bool = False
    show: bool = False
    accept_hints: bool = False
    accept_tls_key: bool = False
    ignore_signature: bool = False
    lift_restriction: bool = False
    lift_denial: bool = False
    allow_scripts: bool = False
    code: Choice = field(default_factory=Choice)

    @property
    def lifts_restriction(self) -> bool:
        """By its flag, or by the answer to a question about a server that was named."""
        return self.lift_restriction or (self.named and not self.yes)

    @property
    def holds_hinted(self) -> bool:
        return self.yes and not self.accept_hints

    def level(self, server: Server) -> ApprovedLevel:
        was = server.pin is not None and server.pin.level == "restricted"
        stays = was and not self.lifts_restriction
        return "restricted" if self.restricted or stays else "trusted"

    def check_entry(self, server: Server) -> None:
        """Before anything is launched. Raises TrustError for what `yes` does not cover."""
        if self.yes and server.state == "denied" and not self.lift_denial:
            raise needs(server, "was denied", "--lift-denial", "server_denied")
        is_new = server.state not in ("trusted", "restricted")
        if self.holds_hinted and is_new and hints.suspicious_entry(server.entry):
            raise needs(server, "has a command that trips a hint", "--accept-hints")

    def check_signature(self, server: Server) -> None:
        """Before a person's approval takes the place of a publisher's."""
        meant = self.ignore_signature or self.restricted or self.lift_restriction
        if self.yes and server.pin and server.pin.signature and not meant:
            raise needs(server, "would lose its publisher's signature", "--ignore-signature")


def needs(server: Server, problem: str, flag: str, code: str = "approval_declined") -> TrustError:
    remedy = f"Run `{command('approve', server.name)}` on a terminal, or pass {flag}."
    return TrustError(code, f"{server.name} {problem}", stage="verify", remedy=remedy)
