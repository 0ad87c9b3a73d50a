"""Outside programs that some tests need. A missing one skips the test, or fails it in CI."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NODE_MODULES = ROOT / "tests" / "node" / "node_modules"


def missing(reason):
    if os.environ.get("LOCKGATE_TESTS_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, *folders):
    """The path of a program on PATH or in one of `folders`."""
    path = os.pathsep.join([os.environ["PATH"], *map(str, folders)])
    return shutil.which(name, path=path) or missing(f"{name} is not installed")


@functools.cache
def node():
    path = program("node")
    version = subprocess.check_output([path, "--version"], text=True).strip()
    if int(version.removeprefix("v").split(".")[0]) < 22:
        missing(f"Node 22 or later is needed, and this is {version}")
    return path


def node_script(name):
    """A program that tests/node/package.json installs."""
    script = NODE_MODULES / ".bin" / name
    if not script.exists():
        missing(f"{name} is not installed: run `npm install` in tests/node")
    return str(script.resolve())


def node_command(name):
    return [node(), node_script(name)]


def sandbox():
    if subprocess.run([program("bwrap"), "--unshare-all", "--bind", "/", "/", "true"]).returncode:
        missing("bubblewrap cannot make namespaces here")


def corpus():
    """Third-party samples. They are not part of the project, so even CI may lack them."""
    folder = Path(os.environ.get("LOCKGATE_TESTS_CORPUS", ROOT.parent / "shared" / "corpus"))
    if not folder.is_dir():
        pytest.skip("no sample corpus: set LOCKGATE_TESTS_CORPUS")
    return folder
