"""What every part of the host needs: the config, the store, the audit log and the network."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from lockgate.config.files import Config, data_folder
from lockgate.host.addons.chain import Addons
from lockgate.host.background import Background
from lockgate.host.signals import Signal
from lockgate.host.turns import Turns
from lockgate.host.users import Users
from lockgate.net.flight import Flight
from lockgate.packages.installer import Installer
from lockgate.policy.masking import Masker
from lockgate.protocol.wire import Trace
from lockgate.store import Store

if TYPE_CHECKING:
    from lockgate.addons import Addon
    from lockgate.audit import AuditLog
    from lockgate.auth.exchanges import Exchanges
    from lockgate.auth.forwarding import Forwarder
    from lockgate.auth.logins import Logins
    from lockgate.discovery.manifests import Manifests
    from lockgate.host.sign_ins import SignIns
    from lockgate.net.client import Net


class Runtime:
    def __init__(
        self, config: Config, store: Store, trace: Trace | None, addons: "Iterable[Addon]" = ()
    ) -> None:
        # First: if one cannot be loaded, nothing has been started.
        self.addons = Addons(config, lambda: self.masker, addons)
        self.config, self.limits, self.rules = config, config.limits, config.rules
        self.store = store
        self.trace = trace
        self.flight = Flight(config.limits)
        self.turns = Turns()
        self.installer = Installer(data_folder() / "packages", store.digest(b"packages")[:16])
        self.background = Background()
        self.spawn = self.background.spawn
        self.users = Users(store, self.background)
        self.masker = Masker()  # The inventory replaces it whenever the secrets change.
        self.own_url: str | None = None  # Where this process listens.
        self.configured: Signal[[]] = Signal()

    @property
    def public_url(self) -> str | None:
        return self.config.settings.gateway.public_url or self.own_url

    # Imported on first use, which a server's start should not wait for.

    @cached_property
    def net(self) -> "Net":
        from lockgate.net.client import Net

        return Net(self.rules, self.limits)

    @cached_property
    def audit(self) -> "AuditLog":
        from lockgate.audit import AuditLog

        return AuditLog(self.store, self.config, self.addons.stored)

    @cached_property
    def logins(self) -> "Logins":
        from lockgate.auth.logins import Logins

        return Logins(self.store, self.net, self.audit, self.limits)

    @cached_property
    def sign_ins(self) -> "SignIns":
        from lockgate.host.sign_ins import SignIns

        return SignIns(self.audit, self.background)

    @cached_property
    def manifests(self) -> "Manifests":
        from lockgate.discovery.manifests import Manifests

        return Manifests(self.net)

    @cached_property
    def forwarder(self) -> "Forwarder":
        from lockgate.auth.forwarding import Forwarder

        return Forwarder(self.store, lambda: self.public_url)

    @cached_property
    def exchanges(self) -> "Exchanges":
        from lockgate.auth.exchanges import Exchanges

        return Exchanges(
            self.store,
            self.net,
            config=lambda: self.config,
            scopes_of=self.logins.scopes_of,
            blocked=lambda user: user in self.users.blocked,
            # Cancelling a refresh halfway could lose a token that works only once.
            spawn=lambda work: self.spawn(work, finish=True),
        )

    def configure(self, config: Config) -> None:
        self.config, self.limits, self.rules = config, config.limits, config.rules
        self.net.configure(config.rules, config.limits)
        self.audit.configure(config)
        self.logins.limits = self.flight.limits = config.limits
        self.configured.emit()
