"""`add_selections` in a user's Ray Data pipeline."""

import pytest
from support import data

from shotcaller import Selector, ShotcallerError
from shotcaller.jobs.ray_executor.session import start_ray_session


def test_add_selections_equals_selector(tiny_model_path):
    def count_vowels(texts):  # a local function, which Ray must send by value
        return [[1 + text.count(vowel) for vowel in "aeiou"] for text in texts]

    rows = [{"prompt": query, "number": index} for index, query in enumerate([*data.make_inputs(5), " "])]
    pool = [{"prompt": record["input"], "output": record["output"], "shop": "a"} for record in data.make_records(9)]
    settings = {"model": tiny_model_path, "input": "prompt", "order": "first", "select": "knn", "encoder": count_vowels}
    with start_ray_session():
        import ray.data

        from shotcaller.integrations.ray_data import add_selections

        for changes, message in [({}, "set `prefix`"), ({"prefix": "a", "group": "shop"}, "no column 'shop'")]:
            with pytest.raises(ShotcallerError, match=message):
                add_selections(ray.data.from_items(rows), pool, **settings, **changes)

        default_timeout = ray.data.DataContext.get_current().execution_no_progress_timeout_s
        dataset = add_selections(ray.data.from_items(rows), pool, prefix="few_", batch_size=4, **settings)
        assert dataset.context.execution_no_progress_timeout_s == -1
        assert ray.data.DataContext.get_current().execution_no_progress_timeout_s == default_timeout
        results = sorted(dataset.take_all(), key=lambda row: row["number"])

    selections = Selector(pool, **settings).select(rows)
    for result, row, selection in zip(results, rows, selections, strict=True):
        assert result["prompt"] == row["prompt"]
        assert result["few_prompt"] == selection.prompt
        assert list(result["few_demo_ids"]) == selection.demo_ids
        assert result["few_error"] == selection.error
