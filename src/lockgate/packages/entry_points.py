"""The scripts that start a Python package's programs, changed so that their import is quicker.

An import makes many objects that all stay, yet Python looks for garbage among them again and again.
That is about a tenth of a server's start. So the collector waits until the import is done, and then
goes on as usual. A program that never leaves its import is still collected, only less often.
"""

import re
from pathlib import Path

# As uv writes it. Any other script is left as it is.
_IMPORT = re.compile(rb'(?<=\nimport sys\n)from [\w.]+ import \w+\n(?=if __name__ == "__main__":)')
_QUICKER = b"""\
import gc as _gc
_usual = _gc.get_threshold()[0]
_gc.set_threshold(500_001)
%b\
if _gc.get_threshold()[0] == 500_001:
    _gc.set_threshold(_usual)
_gc.freeze()
_gc.unfreeze()  # Now all objects count as old.
"""


def quicken(programs: Path) -> None:
    """A build may have left links, and they are not followed."""
    for path in programs.iterdir() if programs.resolve() == programs else ():
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                found = _IMPORT.search(file.read(1024))
            if found:
                text = path.read_bytes()
                path.write_bytes(text[: found.start()] + _QUICKER % found[0] + text[found.end() :])
