"""The addons in force, in one list: those of the user's own file, and then the program's."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lockgate.config.files import Config
from lockgate.host.addons.audit import AuditFeed
from lockgate.host.addons.hook import HOOKS, Hook
from lockgate.host.addons.secrets import SecretHooks
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.record import Record
from lockgate.policy.masking import Masker

if TYPE_CHECKING:
    from lockgate.addons.interface import Addon
    from lockgate.host.addons.calls import CallHooks
    from lockgate.policy.permissions import Permissions


class _Loaded(NamedTuple):
    entry: object  # In the config. None for the program's.
    hooks: dict[str, Hook]


class Addons:
    def __init__(
        self, config: Config, masker: Callable[[], Masker], own: "Iterable[Addon]"
    ) -> None:
        self._masker = masker
        self._own = [self._loaded(config, None, addon) for addon in own]
        self._configured: list[_Loaded] = []
        self._feeds: dict[Hook, AuditFeed] = {}  # Also of removed addons, which may have a backlog.
        self.secrets = SecretHooks([])
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Raises ConfigError, and then changes nothing. An unchanged entry keeps its instance."""
        unused, configured = list(self._configured), []
        for entry in config.settings.addons:
            if loaded := next((it for it in unused if it.entry == entry), None):
                unused.remove(loaded)
            configured.append(loaded or self._loaded(config, entry))
        self._configured, self._limits = configured, config.limits
        self._checks, self._results, self._audits, secrets = (
            [it.hooks[name] for it in (*configured, *self._own) if name in it.hooks]
            for name in HOOKS
        )
        self.see_calls = bool(self._checks or self._results)
        self._feeds = {hook: AuditFeed(hook) for hook in self._audits} | self._feeds
        if secrets != self.secrets.hooks:
            self.secrets = SecretHooks(secrets)

    def for_call(
        self, caller: Caller, record: Record, name: str, arguments: Any, permissions: "Permissions"
    ) -> "CallHooks":
        """A call keeps the hooks that it started with."""
        from lockgate.addons.interface import Call
        from lockgate.host.addons.calls import CallHooks

        call = Call(
            method=record.method or "",
            server=record.server or "",
            name=name,
            arguments={} if arguments is None else arguments,
            user=caller.user,
            groups=caller.groups,
            agent=caller.agent,
            run=record.run or "",
            read_only=permissions.read_only,
            labels=frozenset(permissions.labels),
        )
        depth, by_operator = self._limits.json_depth, caller.who == LOCAL_USER
        return CallHooks(self._checks, self._results, call, self._masker, depth, by_operator)

    def stored(self, records: Sequence[Record]) -> None:
        for hook in self._audits:
            self._feeds[hook].add(records, self._limits.audit_backlog)

    async def close(self) -> None:
        await asyncio.gather(*(it.close(self._limits.addon_seconds) for it in self._feeds.values()))

    def _loaded(self, config: Config, entry: Any, own: "Addon | None" = None) -> _Loaded:
        from lockgate.host.addons import loading  # Most starts have no addon.

        addon = loading.validated(own) if entry is None else loading.load(entry, config.main_file)
        hooks = {
            name: Hook(addon, name, lambda: self._limits.addon_seconds, self._mask)
            for name in HOOKS
            if loading.overrides(addon, name)
        }
        return _Loaded(entry, hooks)

    def _mask(self, text: str) -> str:
        return self._masker().text(text)
