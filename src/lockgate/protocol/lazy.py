"""Regular expressions for the modules that `lockgate wrap` imports before it starts its server.

A start uses few of them, and compiling the others would hold up the server.
"""

import re
from typing import Any, AnyStr, cast


def regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """As `re.compile`, but on first use. Call its methods: the functions of `re` refuse it."""
    return cast(re.Pattern[AnyStr], _Regex(pattern, flags))


class _Regex:
    def __init__(self, pattern: Any, flags: int) -> None:
        self._source = pattern, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(*self._source), name)
        setattr(self, name, value)
        return value
