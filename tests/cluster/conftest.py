import pytest

from tests.cluster.isolation import Island, NoNamespaceError


@pytest.fixture
def island():
    try:
        made = Island()
    except NoNamespaceError as error:
        pytest.skip(str(error))
    with made:
        yield made
