import pytest

from hdc_venice.venice import Cache, fit
from tests.venice.samples import TINY_RECIPE, make_labeled_samples


@pytest.fixture(scope="session")
def fitted_venice():
    """A re-ranker whose gate is open, so it can replace predictions. Tests must not modify it."""
    return fit(Cache([make_labeled_samples(600)]), TINY_RECIPE)
