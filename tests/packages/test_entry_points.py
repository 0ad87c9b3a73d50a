"""A locked Python program is imported with few collections, and then runs as it would directly."""

import subprocess
import sys

import pytest

from lockgate.packages import entry_points

SCRIPT = '#!/python\nimport sys\nfrom mail import main\nif __name__ == "__main__":\n    main()\n'
REPORT = "[(gc := __import__('gc')).isenabled(), gc.get_threshold()[0], __import__('hook').seen]"
# Makes 1,000 calls at each depth, and counts the pages that the system had to supply.
DEEP = """
from resource import RUSAGE_SELF, getrusage
from mail import main
def down(depth):
    for _ in range(1000 if depth else 0):
        down(0)
    if depth:
        down(depth - 1)
before = getrusage(RUSAGE_SELF).ru_minflt
down(400)
pages = getrusage(RUSAGE_SELF).ru_minflt - before
"""
ENTRY = {"mail-1.0.dist-info/entry_points.txt": "[console_scripts]\nmail = hook:main\n"}


@pytest.mark.parametrize("own", [None, 1234])
def test_the_collector_waits_only_during_the_import(me, registry, own):
    hook = "import gc\nfrom mail import main\nseen = gc.get_threshold()[0] > 100_000\n"
    files = {"hook.py": hook + f"gc.set_threshold({own})\n" * bool(own), **ENTRY}
    registry.pypi("mail", "1.0", answer=REPORT, files=files)
    me.declare("uvx", f"--python={sys.executable}", "mail").approve()
    usual = subprocess.check_output([sys.executable, "-c", "import gc; print(*gc.get_threshold())"])
    assert me.answer() == str([True, own or int(usual.split()[0]), True])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no getrusage")
def test_deep_calls_during_the_import_do_not_map_memory_each_time(me, registry):
    registry.pypi(
        "mail", "1.0", answer="__import__('hook').pages", files={"hook.py": DEEP, **ENTRY}
    )
    me.declare("uvx", f"--python={sys.executable}", "mail").approve()
    assert int(me.answer()) < 500


def test_only_the_copys_own_usual_scripts_are_changed(tmp_path):
    for name in ("bin", "outside"):
        (tmp_path / name).mkdir()
    (outside := tmp_path / "outside/mail").write_text(SCRIPT)
    (tmp_path / "bin/link").symlink_to(outside)
    (tmp_path / "linked").symlink_to(outside.parent)
    (usual := tmp_path / "bin/mail").write_bytes(SCRIPT.encode())
    (other := tmp_path / "bin/other").write_text(text := SCRIPT.replace("import sys\n", ""))
    for name in ("bin", "linked"):
        entry_points.quicken(tmp_path / name)
    assert (outside.read_text(), other.read_text()) == (SCRIPT, text)
    assert "set_threshold" in usual.read_text()
