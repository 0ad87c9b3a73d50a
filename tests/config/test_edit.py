import stat
import sys

import pytest

from lockgate.config.edit import ConfigDraft
from lockgate.model.entry import Entry, ToolRule
from lockgate.protocol.errors import ConfigError

TEXT = """\
# Mine.
[servers.a]
command = "a"  # Gone with it.
args = [
  "[x]",
]

[servers.a.tools.rm]
enabled = false

# About b.
[servers.b]
url = "https://${HOST}/mcp"

[agents.one]
servers = ["a", "b"]  # Both.
"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "lockgate.toml").write_text(TEXT)
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_edit_changes_only_its_own_lines_and_leaves_a_backup(path, newline):
    path.write_bytes(before := TEXT.replace("\n", newline).encode("utf-8-sig"))
    draft = ConfigDraft(path)
    draft.remove_servers("a")
    draft.add_servers({"c.d": Entry(command="c", env={"T": "${T:-x}"})})
    draft.save()
    expected = "# Mine.\n" + TEXT[TEXT.index("# About b") :].replace('"a", ', "")
    expected += '\n[servers."c.d"]\ncommand = "c"\nenv = { T = "${T:-x}" }\n'
    assert path.read_bytes() == expected.replace("\n", newline).encode()
    assert draft.backup.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    [
        'servers = { a = { command = "a" }, b = { command = "b" } }  # Kept.',
        '[servers]  # Kept.\na = { command = "a" }\nb.command = "b"',
        '[servers.a]\ncommand = """\n[servers.b]\n"""\n[servers.b]  # Kept.\ncommand = "b"',
    ],
)
def test_other_spellings_of_a_table(path, text):
    path.write_text(text)
    draft = ConfigDraft(path)
    entry = Entry(command='"\\\x1b\x7f\n😀', tools={"a b": ToolRule(enabled=False)})
    draft.add_servers({"c": entry})
    draft.remove_servers("a")
    assert draft.settings.servers == {"b": Entry(command="b"), "c": entry}
    assert "# Kept." in draft.text


def test_a_file_that_does_not_parse_or_has_changed_is_left_alone(path):
    draft = ConfigDraft(path)
    draft.remove_servers("a")
    path.write_text("[servers")
    with pytest.raises(ConfigError, match="changed meanwhile"):
        draft.save()
    with pytest.raises(ConfigError, match="Expected"):
        ConfigDraft(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["[servers"]


@pytest.mark.skipif(sys.platform == "win32", reason="modes and links")
def test_a_link_and_its_files_mode_survive(path):
    path.chmod(0o640)
    (link := path.with_name("link.toml")).symlink_to(path)
    draft = ConfigDraft(link)
    draft.remove_servers("b")
    draft.save()
    assert link.is_symlink()
    assert "servers.b" not in path.read_text()
    assert [stat.S_IMODE(file.stat().st_mode) for file in (path, draft.backup)] == [0o640, 0o600]
