"""What every command shares: help, errors, exit statuses and safe output."""

import re
import shlex
import socket
import subprocess
import sys

import pytest

from lockgate import cli
from lockgate.cli import output, root
from lockgate.protocol.identity import __version__

NAMES = [name for section in cli.COMMANDS.values() for name in section]


@pytest.mark.parametrize("name", NAMES)
def test_every_command_has_help_with_examples_that_parse(project, name):
    assert f"\n  {name} " in project.cli("--help").ok().out
    shown = project.cli(name, "--help").ok().out
    assert not re.search(r"[{}]|\[\[|\.\.\.\W*\.\.\.", shown.partition("\n")[0])
    assert not re.search(r"<(str|int|path|list)", shown)
    lines = [line.strip() for line in shown.partition("Examples:")[2].splitlines()]
    examples = [line for line in lines if line.startswith("lockgate ")]
    assert examples
    for example in examples:
        words = shlex.split(example, comments=True)[1:]
        end = next((n for n, word in enumerate(words) if word in ("|", "<", ">", "&&")), None)
        command, words = root.build(cli.COMMANDS), words[:end]
        context = command.make_context("lockgate", words)
        while rest := [*context._protected_args, *context.args]:
            _, command, rest = command.resolve_command(context, rest)
            context = command.make_context(command.name, rest, parent=context)


def test_usage_lines_read_as_in_a_manual(project):
    for words, usage in [
        ("approve", "[NAME...]"),
        ("deny", "NAME..."),
        ("remove", "NAME"),
        ("tools", "[NAME]"),
        ("add", "(THING | -- COMMAND...)"),
        ("publisher trust", "NAME KEY"),
    ]:
        shown = project.cli(*words.split(), "--help").ok().out
        assert shown.startswith(f"Usage: lockgate {words} [OPTIONS] {usage}\n")
    assert "--origin ORIGIN" in shown


def test_version_and_wrong_usage(project):
    assert project.cli("--version").ok().out == f"lockgate {__version__}\n"
    ran = project.cli("statu")
    assert (ran.status, ran.out) == (2, "")
    assert "Did you mean 'status'?" in ran.err
    assert project.cli("status", "--no-such").status == 2


def test_a_broken_config_is_named_and_shows_a_traceback_only_on_request(project):
    ran = project.write("[gateway]\npublic_ulr = 'x'\n").cli("status")
    assert (ran.status, ran.out) == (2, "")
    assert "public_url" in ran.err and "Traceback" not in ran.err
    assert "Traceback" in project.cli("--verbose", "status").err


def test_completion_knows_commands_and_their_options(project):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        project.variables = words | {"_LOCKGATE_COMPLETE": "complete_bash"}
        return project.run().out.split()

    assert complete("lockgate st") == ["stdio", "status"]
    assert complete("lockgate serve --no") == ["--no-auth"]


def test_text_from_a_server_cannot_steer_the_terminal(capsys):
    nasty = "a\x1b[2J\u202e\r\x9b\ud83d"
    output.line(nasty, "red")
    output.table(("name", "note"), [(nasty + "\nforged", nasty), ("日本", None)])
    output.document(nasty + "\x7f")
    lines = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() for line in lines)
    assert lines[0] == "a<U+001B>[2J<U+202E><U+000D><U+009B><U+D83D>"
    assert lines[1].index("NOTE") == lines[3].index("-") + 2  # Each ideograph is two cells wide.
    assert len(lines) == 6


def test_a_narrow_encoding_does_not_fail_a_command(project):
    project.write(servers={"hà_nội": {"command": "true"}}).variables = {"PYTHONIOENCODING": "ascii"}
    assert "h\\xe0_n\\u1ed9i" in project.run("status").ok().out


def test_a_closed_pipe_is_no_error_to_report(project):
    command = project.write(servers={"a": {"command": sys.executable}}).command("status")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=project.env, **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("closed", ["<&-", "<&- >&- 2>&-"])
def test_a_command_runs_with_its_standard_streams_closed(project, closed):
    line = f"{shlex.join(project.write().command('stdio'))} {closed}"
    assert subprocess.run(["sh", "-c", line], env=project.env).returncode == 0


def test_serve_shows_its_first_key_once(project):
    with project.serve() as first:
        assert first.key
    with project.serve() as second:
        assert second.key is None
    assert (first.process.returncode, second.process.returncode) == (0, 0)
    assert first.key not in second.log.read_text()


def test_serve_refuses_no_auth_beyond_loopback_and_a_port_in_use(project):
    ran = project.cli("serve", "--no-auth", "--host", "0.0.0.0", "--port", 0)
    assert (ran.status, "only for loopback" in ran.err) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = project.cli("serve", "--port", taken.getsockname()[1])
    assert (ran.status, "Cannot listen on 127.0.0.1" in ran.err) == (1, True)
