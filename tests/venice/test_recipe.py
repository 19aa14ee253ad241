import pytest

from hdc_venice import InputError
from hdc_venice.venice import Recipe, Venice
from hdc_venice.venice.model import Host


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"features": ("grid5",)}, "FEATURES"),
        ({"heads": 0}, "HEADS"),
        ({"heads": 3}, "WIDTH"),
        ({"tune_share": 0.5}, "MEMBERS"),
        ({"rate": -1.0}, "RATE"),
    ],
)
def test_recipe_names_the_invalid_key(settings, key):
    with pytest.raises(InputError, match=f"MODEL.VENICE.{key} must be"):
        Recipe(**settings)


@pytest.mark.parametrize(
    ("overrides", "num_parameters"),
    [([], 11_296_258), (["MODEL.VENICE.FEATURES", ("embedding",)], 10_950_658)],
)
def test_paper_recipe_has_the_published_parameter_count(overrides, num_parameters):
    recipe = Recipe.from_file("venice/paper.yaml", overrides)
    venice = Venice(recipe, Host(candidates=10, embedding_size=256))
    assert sum(parameter.numel() for parameter in venice.parameters()) == num_parameters
