"""Reading lockgate.toml."""

import pytest

from lockgate.config import files
from lockgate.config.parse import parse
from lockgate.protocol.errors import ConfigError

SERVER = '[servers.a]\ncommand = "a"\n'


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("profil = 1", ["unknown key profil", "nearest known key is profile"]),
        (SERVER + "agrs = []", ["servers.a.agrs", "is args"]),
        (
            SERVER + '[servers.a.tools."x.y"]\npolcy = 1',
            ['servers.a.tools."x.y".polcy', "is policy"],
        ),
        (SERVER + 'policy = "yes"', ["servers.a.policy", '"allow", "ask", "deny"']),
        (SERVER + 'args = "x"', ["servers.a.args", "array"]),
        (SERVER + "env = { PORT = 80 }", ["servers.a.env.PORT", "in quotes"]),
        (SERVER + 'url = "https://a"', ["servers.a", "not both"]),
        ("[servers.a]", ["servers.a", "`command` or `url`"]),
        ('[servers]\na = "a"', ["servers.a must be a table"]),
        ('[agents."a b"]', ['agents."a b"', "not a usable name"]),
        ("[limits]\ncall_seconds = 0", ["limits.call_seconds"]),
        ("[limits]\ncall_seconds = nan", ["limits.call_seconds"]),
        ("[identity]", ["identity", "`issuer`"]),
        (SERVER + SERVER, ["line 3"]),
        (SERVER + r'cwd = "C:\Users"', ["line 3"]),
        ("a = " + "[" * 5000, ["nested too deeply"]),
    ],
    ids=range(16),
)
def test_a_fault_is_named_with_its_place(text, parts):
    with pytest.raises(ConfigError) as caught:
        parse(text, "my.toml")
    assert [part for part in ("my.toml", *parts) if part not in caught.value.message] == []


def test_a_bom_and_crlf_change_nothing(tmp_path):
    text = '# é\n[servers.a]\ncommand = """\na\nb"""\n'
    (path := tmp_path / "a.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert files.load(path).settings == parse(text, "")


@pytest.mark.parametrize(
    ("data", "cause"),
    [(SERVER.encode("utf-16"), "UTF-16"), (b"\n# \xe9", "line 2"), (b"#" * 2**24, "limit")],
    ids=range(3),
)
def test_unreadable_text_names_the_cause(tmp_path, data, cause):
    (path := tmp_path / "a.toml").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        files.load(path)


def test_a_projects_file_adds_servers_and_nothing_else(tmp_path, lockgate_home):
    (lockgate_home / "lockgate.toml").write_text(SERVER + '[servers.b]\ncommand = "b"')
    (path := tmp_path / "lockgate.toml").write_text(SERVER)
    (folder := tmp_path / "deep").mkdir()
    servers = files.load(folder=folder).servers
    assert {name: one.scope for name, one in servers.items()} == {"a": "project", "b": "user"}

    path.write_text(SERVER + '[registries.mine]\nurl = "https://registry.example"')
    with pytest.raises(ConfigError, match="can only declare servers"):
        files.load(folder=folder)
    assert list(files.load(path).servers) == ["a"]


def test_a_rule_overrides_one_row_of_the_profile(tmp_path):
    (path := tmp_path / "a.toml").write_text('profile = "hosted"\n[rules]\nresults = "intact"')
    rules = files.load(path).rules
    assert (rules.results, rules.local_servers) == ("intact", False)
