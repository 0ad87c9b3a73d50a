import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockgate.config.variables import Expander, escape, resolve, variables
from lockgate.model.entry import Entry
from lockgate.model.server import Declared
from lockgate.protocol.errors import ConfigError


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    for name, value in {"T": "t", "EMPTY": "", "NESTED": "${T}", "API_KEY": "hunter22"}.items():
        monkeypatch.setenv(name, value)


def target(folder="", **fields):
    return resolve(Declared("a", Entry(**fields), "", "user", str(folder)), {"k": "stored"})


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("${T}${env:T}", "tt"),
        ("${T:-x}${UNSET:-x}${EMPTY:-x}${env:UNSET:-}${EMPTY}", "txx"),
        ("${UNSET:-http://a:1}", "http://a:1"),
        ("${secret:k}", "stored"),
        ("${NESTED}", "${T}"),
        ("$${T}$T$$", "${T}$T$$"),
    ],
)
def test_a_template_is_expanded_once_and_alike_everywhere(template, text):
    local = target(command="c", args=(template,), env={"A": template})
    remote = target(url=f"https://a/{template}", headers={"A": template})
    assert [local.command[1], local.env["A"], remote.url[10:], remote.headers["A"]] == [text] * 4


@pytest.mark.parametrize("template", ["${UNSET}", "${env:UNSET}", "${secret:UNSET}"])
def test_an_unset_name_is_an_error_that_names_it(template):
    with pytest.raises(ConfigError, match="UNSET") as caught:
        target(url="https://a", headers={"Authorization": f"Bearer {template}"})
    assert caught.value.code == "variable_unset"


def test_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    (tmp_path / ".env").write_text("# Note\nA='${T}'\nB=old\n")
    found = target(tmp_path, command="c", env={"B": "${file:key}"}, env_file=".env", cwd="sub")
    assert (found.env, found.cwd) == ({"A": "${T}", "B": "secret"}, str(tmp_path / "sub"))


def test_secrets_are_noted_for_masking():
    headers = {"Authorization": "Bearer ${T}oken", "Team": "blue"}
    found = target(url="https://a/?k=${API_KEY}", headers=headers)
    assert {"hunter22", "token"} <= found.secrets
    assert "blue" not in found.secrets
    assert "hunter22" not in found.endpoint + repr(found)


def test_a_variable_cannot_add_a_header(monkeypatch):
    monkeypatch.setenv("T", "a\r\nInjected: 1")
    with pytest.raises(ConfigError, match="header"):
        target(url="https://a", headers={"A": "${T}"})


@settings(deadline=None, database=None)
@given(st.lists(st.sampled_from(["$", "{", "}", "T", "${", ":-"])).map("".join))
def test_escaped_text_reads_nothing_and_comes_back_whole(text):
    assert (variables(escape(text)), Expander()(escape(text))) == ([], text)
