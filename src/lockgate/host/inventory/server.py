"""One declared server: its entry, its pin, and what has been seen of it."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, cast

from lockgate.config.schema import Rules
from lockgate.config.variables import AddonSecrets, resolve
from lockgate.host.inventory import wrapped
from lockgate.host.inventory.breaker import Breaker
from lockgate.host.inventory.records import EarlyGrants, Health, LastListing
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.code import Tree
from lockgate.model.entry import Entry
from lockgate.model.permissions import Permissions
from lockgate.model.pin import Approved, Definitions, Level, Pin, TrustState
from lockgate.model.server import Declared, Failure, Handshake, Target, endpoint_of
from lockgate.net import urls
from lockgate.protocol.errors import ConfigError, LockgateError, TrustError
from lockgate.protocol.text import command
from lockgate.trust import confined, runners, state
from lockgate.upstream.peer import Peer

if TYPE_CHECKING:
    from lockgate.upstream.connection import Connection


@dataclass(eq=False)
class Server:
    """Changed in place, and only by the Inventory."""

    declared: Declared
    key: str
    target: Target | None = None
    problem: Failure | None = None  # Why there is no target.
    from_addons: AddonSecrets = field(default_factory=dict, repr=False)
    origin: str | None = None
    launch: str | None = None  # See Pin.launch.
    launch_here: str | None = None  # As format version 1 pinned it: for one working folder.
    pin: Pin | None = None
    shadowed: Pin | None = None  # The pin of the user's entry that this project entry replaces.
    alias: str = ""  # Its name in the inventory, if that is not its own.
    served: bool = True  # False outside the one agent that this process serves.
    embedded: "Connection | None" = None  # If it lives in this process, with no stored records.
    peer: Peer | None = None  # In `lockgate wrap`, the one client that it is served to.
    profile: str = ""  # That client's kind, which has a listing of its own.
    editor_roots: tuple[str, ...] = ()  # Those of that client's that its sandbox would lack.
    early: EarlyGrants | None = None
    drift: Failure | None = None
    locked: bool = False  # Whether its pin is the lockfile's, under --locked.
    state: TrustState = "pending"
    reason: str = ""  # Why it is `changed`.
    usable: bool = False  # Whether callers may be served from it.
    seen: dict[str, LastListing] = field(default_factory=dict)  # These three by owner.
    health: dict[str, Health] = field(default_factory=dict)
    breakers: dict[str, Breaker] = field(default_factory=dict)
    # What users' own processes and sessions list, by Caller.who, for as long as they run.
    own_listings: dict[str, LastListing] = field(default_factory=dict)
    _latest: LastListing | None = field(default=None, repr=False)

    def one_copy(self, seen: LastListing) -> LastListing:
        """An equal listing, in the same order. Most users have the same, and it is kept once."""
        latest = self._latest
        if latest is None or seen != latest or list(seen.digests) != list(latest.digests):
            self._latest = latest = seen
        return latest

    @property
    def name(self) -> str:
        return self.alias or self.declared.name

    @property
    def lock_name(self) -> str:
        """Its name in the lockfile, which must not depend on the other servers of this machine."""
        return self.declared.wrapped.names[0] if self.declared.wrapped else self.declared.name

    entry = cast(Entry, property(attrgetter("declared.entry")))  # Each call reads it many times.

    @property
    def prefix(self) -> str:
        return self.name if self.entry.prefix is None else self.entry.prefix

    @property
    def endpoint(self) -> str:
        return endpoint_of(self.declared.entry)

    @property
    def level(self) -> Level:
        """Its pin's. A project's entry is never trusted in place of a restricted one."""
        level = self.pin.level if self.pin else "denied"
        capped = level == "trusted" and self.shadowed and self.shadowed.level == "restricted"
        return "restricted" if capped else level

    @property
    def approved(self) -> Mapping[str, Approved]:
        return self.pin.definitions if self.pin else {}

    @property
    def code(self) -> Tree | None:
        return self.pin.code if self.pin else None

    @property
    def package(self) -> runners.Request | None:
        """What its command asks npm or uv for."""
        request = runners.parse(self.target.command) if self.target and self.entry.command else None
        return request if isinstance(request, runners.Request) and request.kind != "image" else None

    @property
    def as_approved(self) -> bool:
        """Whether it has a pin for the entry as it is now."""
        if (pin := self.pin) is None or pin.level == "denied":
            return False
        return pin.launch in (None, self.launch) and not state.differences(self.declared, pin)

    @property
    def grants(self) -> Permissions | None:
        """What it has in a sandbox, beyond what its entry names. None: it is to have no sandbox."""
        if self.pin and self.as_approved:
            return confined.pinned(self.pin, self.located(), self.package)
        if self.early and self.early.launch == self.launch:
            return self.early.permissions
        return confined.carried_over(self.pin, self.located(), self.package)

    @property
    def permissions(self) -> Permissions:
        """All that it has in a sandbox, but for the folders that its entry names."""
        if self.target is None:
            return Permissions(network=False)
        return confined.effective(self.grants or Permissions(), self.target, self.package)

    @property
    def handshake(self) -> Handshake | None:
        seen = self.seen_by(LOCAL_USER) if self.peer else next(iter(self.seen.values()), None)
        return seen.handshake if seen else None

    @property
    def shared(self) -> bool:
        """Whether all users share one process or session."""
        return state.may_share(self.declared, self.pin)

    @property
    def how_to_approve(self) -> str:
        """For the operator."""
        if self.locked and self.state != "denied":
            return (
                f"Only the lockfile counts here: run `{command('approve', self.name)}` and"
                f" `{command('lock')}` in a checkout, and roll out the new lockfile."
            )
        return f"Run `{command('approve', self.name)}`."

    @property
    def waits_to_share(self) -> bool:
        return self.entry.per_user is False and not self.shared

    def offers(self, capability: str) -> bool:
        """False only if it is known not to."""
        return (handshake := self.handshake) is None or capability in handshake.capabilities

    def tls_at(self, origin: str | None) -> tuple[str, ...]:
        """The pinned TLS keys, which say nothing of another origin."""
        return self.pin.tls if self.pin and self.pin.origin == origin else ()

    def credential_owner(self, user: str) -> str:
        return user if self.declared.entry.per_user else ""

    def seen_by(self, user: str) -> LastListing | None:
        return self.seen.get(self.credential_owner(user) + self.profile)

    def is_users_place(self, place: str) -> bool:
        """Whether a key of `seen` stands for one user's process, which a review cannot list."""
        return bool(place.partition("\n")[0]) and not self.entry.per_user

    def listed_to(self, caller: Caller) -> LastListing | None:
        return self.own_listings.get(caller.who) or self.seen_by(caller.user)

    def held_from(self, caller: Caller) -> Definitions:
        return self._held(filter(None, [self.listed_to(caller)]))

    def held(self, user: str | None = None) -> Definitions:
        """Definitions that wait for review: in one user's listing, or in anybody's."""
        return self._held(
            self.seen.values() if user is None else filter(None, [self.seen_by(user)])
        )

    def _held(self, listings: Iterable[LastListing]) -> Definitions:
        return {
            key: definition
            for seen in listings
            for key, definition in seen.held.items()
            if (known := self.approved.get(key)) is None
            or (known.level != "denied" and not known.covers(seen.digests.get(key)))
        }

    def resolve(
        self,
        secrets: Mapping[str, str],
        from_addons: AddonSecrets,
        rules: Rules,
        digest: Callable[[bytes], str],
    ) -> None:
        """Expand the entry. A fault in it disables this server alone."""
        self.from_addons = from_addons
        self.target = self.problem = self.origin = self.launch = self.launch_here = None
        try:
            if self.entry.command and not rules.local_servers:
                remedy = "Serve it over HTTP, or set `local_servers = true` under [rules]."
                problem = "This profile runs no local commands"
                raise ConfigError("local_server_refused", problem, stage="locate", remedy=remedy)
            is_wrapped = self.declared.wrapped is not None
            target = (
                wrapped.target(self.declared, secrets)
                if is_wrapped
                else resolve(self.declared, secrets, from_addons)
            )
            if target.url:
                urls.check_url(target.url, rules, allow_http=self.entry.allow_http)
                self.origin = urls.origin(target.url)
            if is_wrapped:  # Its key already covers all that it runs.
                self.launch = self.key
            else:
                redacted = resolve(self.declared, secrets, from_addons, redact=True)
                self.launch = digest(state.launch(redacted))
                self.launch_here = digest(state.launch(redacted, this_folder=True))
            self.target = target
        except LockgateError as error:
            self.problem = Failure(error.code, error.message, "locate", self.endpoint, error.remedy)

    def update_trust_state(self) -> None:
        if self.pin and self.launch_here and self.pin.launch == self.launch_here:
            self.launch = self.launch_here
        verdict = state.judge(self.declared, self.pin, self.origin, self.launch, time.time())
        self.state, self.reason = verdict
        if self.state == "trusted":
            self.state = self.level
        if self.drift and self.state in ("trusted", "restricted"):
            self.state, self.reason = "changed", self.drift.message
        approved = self.state in ("trusted", "restricted")
        self.usable = approved and self.served and self.entry.enabled and self.target is not None

    def under(self, pin: Pin) -> "Server":
        """A copy, as it would be with another pin."""
        copy = dataclasses.replace(self, pin=pin, drift=None)
        copy.update_trust_state()
        return copy

    def withdraw(self) -> None:
        """It is no longer declared. Calls that still hold it are told so."""
        self.target = self.problem = None
        self.usable = False

    def located(self) -> Target:
        if self.target:
            return self.target
        failure = self.problem or Failure("server_unknown", "it is not declared", "locate")
        raise ConfigError(
            failure.code,
            f"{self.name}: {failure.message}",
            stage=failure.stage,
            endpoint=failure.endpoint,
            remedy=failure.remedy,
        )

    def holding(self, name: str, why: str) -> TrustError:
        return self._untrusted("definition_held", f"{name} {why}, and is held until it is approved")

    def _untrusted(self, code: str, problem: str) -> TrustError:
        remedy = self.how_to_approve
        return TrustError(code, problem, stage="verify", endpoint=self.endpoint, remedy=remedy)

    def refusal(self) -> LockgateError:
        """Why this server is not usable."""
        if not self.entry.enabled:
            return ConfigError("server_disabled", f"{self.name} is switched off", stage="admit")
        try:
            self.located()
        except ConfigError as error:
            return error
        code, problem = {
            "pending": ("server_pending", "has not been approved"),
            "denied": ("server_denied", "was denied"),
        }.get(self.state, ("server_changed", f"has changed since its approval: {self.reason}"))
        code = self.drift.code if self.drift and self.state == "changed" else code
        return self._untrusted(code, f"The server {self.name} {problem}")
