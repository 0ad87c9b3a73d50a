"""Lockgate finds MCP servers, proves they are still what you approved, and serves them.

The names in `__all__` and those of `lockgate.serverkit` are the whole public interface.
"""

import importlib
from typing import TYPE_CHECKING

from lockgate.protocol.identity import __version__

if TYPE_CHECKING:
    from lockgate.library.callbacks import Consent, ConsentRequired, Progress, Question
    from lockgate.library.host import Host
    from lockgate.library.run import Run
    from lockgate.library.values import Result, Tool, Tools
    from lockgate.protocol.errors import ConfigError, LockgateError, RpcError
else:
    # On first use, since every command imports this package and few of them need the library.
    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"lockgate.{module}"), name)
        raise AttributeError(f"module 'lockgate' has no attribute {name!r}")

    def __dir__():
        return __all__


_HOMES = {
    "library.callbacks": ("Consent", "ConsentRequired", "Progress", "Question"),
    "library.host": ("Host",),
    "library.run": ("Run",),
    "library.values": ("Result", "Tool", "Tools"),
    "protocol.errors": ("ConfigError", "LockgateError", "RpcError"),
}

__all__ = [
    "ConfigError",
    "Consent",
    "ConsentRequired",
    "Host",
    "LockgateError",
    "Progress",
    "Question",
    "Result",
    "RpcError",
    "Run",
    "Tool",
    "Tools",
    "__version__",
]
