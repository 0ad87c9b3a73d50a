"""From an entry of `addons` in the user's own file to an instance of its class."""

import importlib
import importlib.util
import secrets
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lockgate.addons.interface import Addon
from lockgate.host.addons.hook import HOOKS
from lockgate.protocol.errors import ConfigError


def load(entry: str | dict[str, Any], config_file: Path) -> Addon:
    options = {"class": entry} if isinstance(entry, str) else dict(entry)
    name = options.pop("class", None)
    try:
        source, _, attribute = str(name).rpartition(":")
        if not (isinstance(name, str) and source and attribute):
            raise ValueError('write "module:Class" or "file.py:Class", in a table as `class`')
        kind = getattr(_module(source, config_file.parent), attribute)
        if not (isinstance(kind, type) and issubclass(kind, Addon)):
            raise TypeError("it is not a subclass of lockgate.Addon")
        return validated(kind(**options))
    except (Exception, SystemExit) as error:
        problem = f"The addon {name or 'without a `class`'} cannot be loaded"
        raise ConfigError(
            "addon_invalid",
            f"{problem}: {type(error).__name__}: {error}",
            stage="config",
            remedy=f"Fix it, or remove it from `addons` in {config_file}.",
        ) from error


def validated(addon: object) -> Addon:
    if not isinstance(addon, Addon):
        raise TypeError(f"An addon must be an instance of lockgate.Addon, and {addon!r} is not")
    # A misspelled hook must not pass for a check that is in force.
    if not any(overrides(addon, hook) for hook in HOOKS):
        raise TypeError(f"{type(addon).__name__} has none of the hooks {', '.join(HOOKS)}")
    return addon


def overrides(addon: Addon, hook: str) -> bool:
    return getattr(getattr(addon, hook), "__func__", None) is not getattr(Addon, hook)


def _module(source: str, folder: Path) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    # Under a name of its own, so that it hides no other module.
    name = f"lockgate_addon_{secrets.token_hex(4)}"
    spec = importlib.util.spec_from_file_location(name, folder / Path(source).expanduser())
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
