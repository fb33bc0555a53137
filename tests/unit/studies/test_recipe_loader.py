"""The built-in recipes."""

import pytest

from shotcaller.studies.recipe_loader import RECIPE_PATHS, load_recipe
from shotcaller.studies.registry import STUDIES


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("name", RECIPE_PATHS)
def test_recipe_is_valid(name, is_small):
    study_name, experiments = load_recipe(name, {"limit": 5}, is_small=is_small, data_directory="s3://bucket/data")
    assert study_name in STUDIES
    if is_small:
        assert len(experiments) == 2
    for experiment in experiments:
        settings = experiment.create_settings({})
        assert settings.load_task()
        assert settings.limit == 5
        assert experiment.pool_path.startswith("sample:" if is_small else ("sample:", "s3://bucket/data/"))
