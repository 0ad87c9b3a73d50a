from tests.support.stores import cluster, place, store_url  # noqa: F401
