"""A file that an editor or a shell left open for Lockgate does not reach into a sandbox."""

import os

import pytest

from tests.support import needs

OPEN_FILES = "[os.path.realpath(f'/proc/self/fd/{it}') for it in os.listdir('/proc/self/fd')]"


@pytest.fixture
def left_open(tmp_path_factory):
    needs.sandbox()
    with (tmp_path_factory.mktemp("outside") / "private").open("w+") as file:
        yield file


@pytest.mark.parametrize("network", [["api.example.com"], False], ids=["a list", "none"])
def test_a_server(me, registry, left_open, network):
    registry.pypi("mail", "1.0.0", answer=OPEN_FILES)
    me.declare("uvx", "mail", network=network).cli("approve", "--yes").ok()
    os.set_inheritable(left_open.fileno(), True)
    seen = me.answer()
    assert "/proc/" in seen
    assert left_open.name not in seen


def test_an_install_script(me, registry, left_open):
    build = f"assert {left_open.name!r} not in (lambda os: {OPEN_FILES})(__import__('os'))"
    registry.pypi("mail", "1.0.0", build=build)
    os.set_inheritable(left_open.fileno(), True)
    me.declare("uvx", "mail").cli("approve", "--yes", "--allow-scripts", "mail").ok()
    assert me.copies()
