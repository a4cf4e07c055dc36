import numpy as np
import pytest

from tests.support.native import INSTRUCTION_SETS


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
