"""Reading the config files, and applying edits. After a broken edit, the old config stays."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lockgate.config import files
from lockgate.config.files import Config
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.runtime import Runtime
from lockgate.model.record import Record
from lockgate.model.server import Failure
from lockgate.protocol.errors import ConfigError, LockgateError
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json

if TYPE_CHECKING:
    from lockgate.host.inventory.lockfile import Lock


log = logging.getLogger(__name__)

Extend = Callable[[Config], Config]  # Adds editors' wrapped entries.


class ConfigFiles:
    def __init__(
        self, explicit: Path | None, folder: Path, *, locked: bool, extend: Extend | None = None
    ) -> None:
        self._extend = extend
        self._explicit = explicit
        self._folder = folder
        self._locked = locked
        # Taken before the first reading, so that no edit goes unnoticed.
        self._applied = self._last_seen = files.stamp(explicit, folder)

    def read(self) -> "tuple[Config, Lock | None]":
        config = files.load(self._explicit, self._folder)
        if self._extend:
            config = self._extend(config)
        if not self._locked:
            return config, None
        from lockgate.host.inventory.lockfile import Lock

        return config, Lock(config)

    def were_edited(self) -> bool:
        before, self._last_seen = self._last_seen, files.stamp(self._explicit, self._folder)
        # A file must stay the same for a tick: one that is being saved may be empty for a moment.
        if self._last_seen == before != self._applied:
            self._applied = before
            return True
        return False


@dataclass(eq=False)
class Reloader:
    runtime: Runtime
    inventory: Inventory
    files: ConfigFiles
    problem: Failure | None = None  # Why the last edit was rejected.

    async def follow(self) -> None:
        if self.files.were_edited():
            with contextlib.suppress(LockgateError):  # Logged, and kept as `problem`.
                await self.reload()

    async def reload(self) -> None:
        old = self.runtime.config
        try:
            new, lock = self.files.read()
            if new.settings.store != old.settings.store:
                raise ConfigError("config_invalid", "A change of `store` needs a restart")
            self.runtime.addons.configure(new)
        except LockgateError as error:
            self.problem = Failure.of(error)
            log.error("Keeping the last good config: %s", one_line(str(error)))
            self._record("rejected", {"problem": error.message})
            raise
        self.problem, self.inventory.lock = None, lock
        self.runtime.configure(new)
        if new != old:
            self._record("changed", files.differences(old, new))
        await self.inventory.load_or_retry()

    def _record(self, outcome: str, detail: Json) -> None:
        detail = self.runtime.masker.value({"file": str(self.runtime.config.main_file), **detail})
        self.runtime.audit.add(Record(kind="config", outcome=outcome, detail=detail))
