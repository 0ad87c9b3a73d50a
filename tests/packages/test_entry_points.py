"""A locked Python program is imported with few collections, and then runs as it would directly."""

import subprocess
import sys

import pytest

from lockgate.packages import entry_points

SCRIPT = '#!/python\nimport sys\nfrom mail import main\nif __name__ == "__main__":\n    main()\n'
REPORT = "[(gc := __import__('gc')).isenabled(), gc.get_threshold()[0], __import__('hook').seen]"


@pytest.mark.parametrize("own", [None, 1234])
def test_the_collector_waits_only_during_the_import(me, registry, own):
    hook = "import gc\nfrom mail import main\nseen = gc.get_threshold()[0] > 100_000\n"
    files = {
        "hook.py": hook + f"gc.set_threshold({own})\n" * bool(own),
        "mail-1.0.dist-info/entry_points.txt": "[console_scripts]\nmail = hook:main\n",
    }
    registry.pypi("mail", "1.0", answer=REPORT, files=files)
    me.declare("uvx", f"--python={sys.executable}", "mail").approve()
    usual = subprocess.check_output([sys.executable, "-c", "import gc; print(*gc.get_threshold())"])
    assert me.answer() == str([True, own or int(usual.split()[0]), True])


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
