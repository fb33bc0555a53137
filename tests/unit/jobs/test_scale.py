"""The points of a sweep."""

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.jobs.scale import build_sweep_points


def test_one_setting_varies_at_a_time():
    settings = Settings(order="first", shots=2, candidates=4, workers=1)
    pool = read_pool([{"input": str(number), "output": "x"} for number in range(2000)], settings)
    points = build_sweep_points(settings, pool, {"shots": [2, 5], "candidates": [4, 8], "workers": [1, 2]})
    assert [
        (point.swept_name, point.pool_size, point.settings.shots, point.settings.candidates, point.settings.workers)
        for point in points
    ] == [
        ("pool_size", 100, 2, 4, 1),
        ("pool_size", 1000, 2, 4, 1),
        ("pool_size", 2000, 2, 4, 1),
        ("shots", 2000, 2, 4, 1),
        ("shots", 2000, 5, 5, 1),
        ("candidates", 2000, 2, 4, 1),
        ("candidates", 2000, 2, 8, 1),
        ("workers", 2000, 2, 4, 1),
        ("workers", 2000, 2, 4, 2),
    ]
