import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse


@pytest.fixture(scope="session")
def make_data():
    """Counts of 120 genes for types named by letters. Genes 5t to 5t + 4 mark the t-th letter."""

    def make(sizes, seed=0, depth=1.0):
        rng = np.random.default_rng(seed)
        types = np.repeat(np.arange(len(sizes)), sizes)
        rates = np.tile(np.random.default_rng(0).lognormal(1, 0.7, 120), (len(types), 1))
        rates[:, :20] = np.where(types[:, None] == np.arange(20) // 5, 20, 0.5)
        counts = sparse.csr_matrix(rng.poisson(depth * rates * rng.uniform(0.6, 1.5, (len(types), 1))))
        obs = pd.DataFrame({"type": np.array(list("abcd"))[types]}).rename(index="cell{}".format)
        return AnnData(counts, obs, pd.DataFrame(index=[f"Gene{number}" for number in range(120)]))

    return make


@pytest.fixture
def data(make_data):
    return make_data([60, 50, 40])


@pytest.fixture(scope="session")
def markers():
    return [f"Gene{number}" for number in range(20)]


@pytest.fixture(scope="session")
def noise():
    return [f"Gene{number}" for number in range(100, 120)]
