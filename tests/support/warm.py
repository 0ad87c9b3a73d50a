"""Fill an npm and a uv cache with the real servers, so that tests can lock them offline.

The tests share the installed copies too, since each takes seconds to install.
It also writes the settings that a test's user needs for these caches. They hold today's cutoff,
or a later run would choose releases that have aged since and were never fetched.
"""

import asyncio
import os
import subprocess
import time
from datetime import UTC, datetime

from lockgate.config.limits import DAY, Limits
from lockgate.model.entry import Entry
from lockgate.model.server import Declared, Target
from lockgate.packages.installer import Installer
from lockgate.packages.tools import Job
from lockgate.trust import runners
from tests.support import real


async def fetch(command, cutoff):
    installer = Installer(real.SERVERS / "packages", "warm")
    declared = Declared("server", Entry(command=command[0]), "", "user")
    job = Job(Target(declared=declared), runners.parse(command), Limits().install_seconds)
    tree = (await installer.resolve(job, cutoff)).tree
    await installer.ensure(job, tree)
    installer.copies.hold(tree.digest)


async def fetch_all(cutoff):
    await asyncio.gather(*(fetch(command, cutoff) for command in real.every_package()))


def main():
    cutoff = time.time() - Limits().release_age_days * DAY
    date = datetime.fromtimestamp(cutoff, UTC).isoformat()
    npm, uv = real.SERVERS / "npm-cache", real.SERVERS / "uv-cache"
    os.environ |= {"npm_config_cache": str(npm), "UV_CACHE_DIR": str(uv)}
    os.environ["UV_PYTHON_PREFERENCE"] = "only-system"  # A test's home has no other Python.
    os.environ["PATH"] = os.pathsep.join([*real.interpreters(), os.environ["PATH"]])
    asyncio.run(fetch_all(cutoff))
    registry = subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()
    (real.SERVERS / "npmrc").write_text(f"registry={registry}\ncache={npm}\nbefore={date}\n")
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    settings = f'index-url = "{index}"\n' * bool(index) + f'cache-dir = "{uv}"\n'
    (real.SERVERS / "uv.toml").write_text(f'{settings}[pip]\nexclude-newer = "{date}"\n')


if __name__ == "__main__":
    main()
