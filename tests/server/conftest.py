import pytest

from tests.support.server import Running


@pytest.fixture(scope="module")
def server(smollm):
    with Running(smollm) as running:
        yield running


@pytest.fixture
def tiny_server(tiny):
    with Running(tiny) as running:
        yield running
