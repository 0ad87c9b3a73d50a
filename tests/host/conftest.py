import pytest

from tests.support.fakes import Fake


@pytest.fixture
def fake(tmp_path):
    return Fake(tmp_path / "fake")
