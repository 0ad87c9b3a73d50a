import json
import os
import sysconfig

import pytest

from lockgate.config.files import Config
from lockgate.config.limits import Limits
from lockgate.config.schema import Registry, Rules, Settings
from lockgate.discovery.finder import Finder
from lockgate.discovery.manifests import Manifests
from lockgate.net.client import Net
from tests.support.sites import Site

PLACES = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "COPILOT_HOME")
PLACES += ("GEMINI_CLI_HOME", "OPENCODE_CONFIG")
QUICK = Limits(manifest_retry_seconds=(0.001, 0.001, 0.001))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty home folder, so that no test reads or writes a real editor's files."""
    folder = tmp_path_factory.mktemp("user")
    for name in ("HOME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(folder))
    for name in (*PLACES, "DBUS_SESSION_BUS_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    return folder


@pytest.fixture
def save():
    def save(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
        path.write_bytes(text.encode())
        return path

    return save


@pytest.fixture
def site():
    with Site().serve() as site:
        yield site


@pytest.fixture
def manifests():
    return Manifests(Net(Rules(), QUICK))


@pytest.fixture
def finder(tmp_path, site, manifests):
    """Its one registry is `site`."""
    settings = Settings(registries={"test": Registry(url=site.url, token="${secret:token}")})
    return Finder(Config(settings, {}, tmp_path / "lockgate.toml"), manifests, {"token": "t0ken"})
