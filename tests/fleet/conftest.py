from tests.gateway.conftest import peer, stack  # noqa: F401
from tests.support.stores import cluster, store_url  # noqa: F401
