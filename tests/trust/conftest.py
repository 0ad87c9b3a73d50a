import pytest

from tests.support.fakes import Fake


@pytest.fixture
def fake(tmp_path_factory):
    """Outside the project's folder, as an installed server is."""
    return Fake(tmp_path_factory.mktemp("fake"))


@pytest.fixture
def other(tmp_path_factory):
    return Fake(tmp_path_factory.mktemp("other"))
