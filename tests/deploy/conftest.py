from tests.cluster.conftest import island  # noqa: F401
