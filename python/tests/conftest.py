import numpy as np
import pytest


@pytest.fixture
def random():
    print("seed", seed := np.random.SeedSequence().entropy)
    return np.random.default_rng(seed)
