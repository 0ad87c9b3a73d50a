import contextlib

import pytest

from tests.gateway.peer import Peer
from tests.support.stores import cluster, store_url  # noqa: F401


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def peer(stack):
    return await stack.enter_async_context(Peer().serving())
