"""Container images. The engine stores them, and checks their digests."""

import json
import re
from pathlib import Path

import msgspec

from lockgate.model.code import Package, Tree
from lockgate.packages.tools import Job, Resolved
from lockgate.protocol import lazy
from lockgate.trust import packages, runners
from lockgate.trust.runners import Request, Unlocked

_HUB = lazy.regex(r"^(?:docker\.io/)?(?:library/)?")


async def resolve(job: Job, folder: Path, *, refresh: bool) -> Resolved | Unlocked:
    """The image that `run` would take. With `refresh`, the one that its tag now stands for."""
    request, image = job.request, job.request.wanted[0]
    digest = request.exact
    if digest is None:
        engine = job.program(packages.program(request.runner))
        inspect = [engine, "image", "inspect", "--format={{json .RepoDigests}}", image]
        done = await job.run(inspect, folder)
        if not done.ok or (refresh and _digest(request, done.out)):
            platform = re.findall(r"--platform[= ](\S+)", " ".join(request.options))
            pull = [engine, "pull", *(f"--platform={it}" for it in platform), image]
            if not (done := await job.run(pull, folder)).ok:
                raise job.failed(f"Pulling {image}", done)
            done = await job.run(inspect, folder)
        if not (done.ok and (digest := _digest(request, done.out))):
            return Unlocked("its image was built here")
    tag = image.partition("@")[0].removeprefix(request.name).removeprefix(":") or "latest"
    fields = {"name": request.name, "version": tag, "hashes": [digest]}
    package = msgspec.convert(fields, Package)
    return Resolved(Tree(kind="image", wanted=request.wanted, packages=(package,)))


def command(request: Request, package: Package) -> tuple[str, ...]:
    """With the digest in place of the tag. An image that is here needs no registry."""
    before = list(request.options)
    for index, word in enumerate(before):
        if word == "--pull=always" or before[index - 1 : index + 1] == ["--pull", "always"]:
            before[index] = word.replace("always", "missing")
    return *before, f"{package.name}@{''.join(package.hashes)}", *request.args


def _digest(request: Request, listed: str) -> str | None:
    for reference in json.loads(listed) or ():
        name = _HUB.sub("", runners.name_of("image", reference))
        if name == _HUB.sub("", request.name):
            return runners.exact_version("image", reference)
    return None
