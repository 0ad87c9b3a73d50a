import contextlib

import pytest

from tests.support.fakes import Fake
from tests.upstream.peers import Opener

LEGACY = ["legacy stdio", "legacy http", "legacy sse"]
MODERN = ["modern stdio", "modern http"]


@pytest.fixture
async def connect(tmp_path, stack):
    opener = Opener(tmp_path)
    yield opener
    await opener.close()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(tmp_path, stack):
    """Makes a fake of a kind such as "legacy http". Its entry is `fake.server`."""

    def start(kind, **settings):
        era, transport = kind.split()
        fake = Fake(tmp_path / "fake", era, **settings)
        fake.kind = kind
        if transport == "stdio":
            fake.server = fake.entry()
        else:
            fake.server = {"url": stack.enter_context(fake.serve(transport))}
        return fake

    return start


@pytest.fixture(params=LEGACY + MODERN)
def fake(request, start):
    return start(request.param)


@pytest.fixture(params=LEGACY)
def legacy(request, start):
    return start(request.param)
