"""The scripts that start a Python package's programs, changed so that their import is quicker.

1. An import makes many objects that all stay, yet Python looks for garbage among them again and
   again. That is about a tenth of a server's start. So the collector waits until the import is
   done. A program that never leaves its import is still collected, only less often.
2. Python 3.11 maps and unmaps memory whenever a call crosses the end of its 16 KiB of stack, as
   do later ones without the fix for python/cpython#142183. Importing the MCP SDK does that about
   3,000 times. So the import runs in a large frame, for which Python takes twice the room.
"""

import re
from pathlib import Path

# As uv writes it. Any other script is left as it is.
_IMPORT = re.compile(
    rb'(?<=\nimport sys\n)from [\w.]+ import (\w+)\n(?=if __name__ == "__main__":)'
)
_QUICKER = b"""\
def _import():
    global %b
    %b\
if sys.version_info >= (3, 11):
    _import.__code__ = _import.__code__.replace(co_stacksize=32768)
import gc as _gc
_usual = _gc.get_threshold()[0]
_gc.set_threshold(500_001)
_import()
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
                text, quicker = path.read_bytes(), _QUICKER % (found[1], found[0])
                path.write_bytes(text[: found.start()] + quicker + text[found.end() :])
