import pytest

from tests.auth.logins.desk import open_desk
from tests.support.protected import Protected


@pytest.fixture
async def desk(lockgate_home):
    async with open_desk(lockgate_home) as opened:
        yield opened


@pytest.fixture
async def server():
    async with Protected() as running:
        yield running
