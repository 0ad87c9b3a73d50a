"""The places on this computer that a sandbox treats apart."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lockgate.config import files

SYSTEM = tuple(
    map(Path, ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store"))
)
KERNEL = (Path("/proc"), Path("/dev"), Path("/sys"))
TMP = Path("/tmp")

_SHARED = (TMP, *map(Path, ("/var", "/var/tmp", "/var/lib", "/run", "/opt", "/mnt", "/media")))
_CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .npmrc .yarnrc.yml .pypirc .pgpass
    .my.cnf .vault-token .password-store .pki .terraform.d .mozilla .thunderbird .claude.json
    .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json .cursor/mcp.json
    .cargo/credentials.toml .m2/settings.xml .gradle/gradle.properties
    .cache/huggingface/token .local/share/keyrings .local/share/kwalletd
    .local/share/opencode/auth.json
    .config/gcloud .config/gh .config/glab-cli .config/git/credentials .config/op .config/rclone
    .config/sops .config/containers .config/github-copilot .config/google-chrome .config/chromium
    .config/BraveSoftware .config/microsoft-edge .config/Claude .config/Code .config/opencode
    .config/Cursor .config/zed/settings.json .codeium/windsurf/mcp_config.json .codex/config.toml
    .config/pip .pip .config/uv .local/share/uv/credentials .bunfig.toml .config/pnpm/rc
    .config/pypoetry/auth.toml .gem/credentials
    """.split()  # noqa: SIM905
# Only root may read these.
_SYSTEM_SECRETS = ("shadow", "shadow-", "gshadow", "gshadow-", "ssh", "ssl/private")
# Through these sockets a program runs commands or signs as the user.
_SESSIONS = (".X11-unix", "ssh-*", "tmux-*", "dbus-*", "vscode-*")


def own_folders() -> list[Path]:
    return [files.data_folder().resolve(), files.user_file().parent.resolve()]


def homes() -> Path:
    return files.data_folder().resolve() / "sandboxes"


def is_own(real: Path) -> bool:
    """Whether Lockgate keeps something there. With LOCKGATE_HOME, the user may too."""
    own = own_folders()
    kept = [homes(), homes().with_name("packages")]
    return real in own or within(real, kept) or (real.parent in own and not real.is_dir())


def is_broad(real: Path) -> bool:
    """Whether it holds far more than one server's work."""
    home = Path.home().resolve()
    settings = (home / ".config", home / ".cache", home / ".local", home / ".local/share")
    session = real.is_relative_to("/run/user") and len(real.parts) <= 4
    return home.is_relative_to(real) or real in (*_SHARED, *settings) or session


def credentials() -> list[Path]:
    """As they are written, whether they exist or not."""
    home = Path.home()
    return [home / name for name in _CREDENTIALS]


def holds_credentials(path: Path) -> bool:
    known, real = credentials(), path.resolve()
    around = {str(it) for it in (real, *real.parents)}  # As text, which is several times faster.
    return within(path, known) or not around.isdisjoint(map(os.path.realpath, known))


def secrets(sources: Iterable[Path]) -> Iterator[Path]:
    """What stays hidden inside these folders, by its real path."""
    home, sources = Path.home().resolve(), list(sources)
    found = [*credentials(), *(Path("/etc", name) for name in _SYSTEM_SECRETS)]
    if within(home, sources):  # No list knows all that programs keep there.
        found += [*home.glob(".*"), home / "snap"]
    if TMP in sources:
        found += [path for name in (*_SESSIONS, "lockgate-*") for path in TMP.glob(name)]
    return (path.resolve() for path in found if os.path.exists(path))  # noqa: PTH110 (never raises)


def short(path: Path) -> str:
    """With ~ for the home folder."""
    home = Path.home()
    return ("~" / path.relative_to(home)).as_posix() if path.is_relative_to(home) else str(path)


def absolute(text: str, folder: str) -> Path:
    if text == "~" or text.startswith("~/"):
        text = f"{Path.home()}{text[1:]}"
    return Path(os.path.normpath(Path(folder, text)))


def within(path: Path, folders: Iterable[Path]) -> bool:
    return not {path, *path.parents}.isdisjoint(folders)


def outermost(paths: Iterable[Path]) -> list[Path]:
    everyone = set(paths)
    return sorted(path for path in everyone if everyone.isdisjoint(path.parents))
