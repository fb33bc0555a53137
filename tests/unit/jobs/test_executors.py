"""The choice of an executor and of a generation engine."""

import pytest

from shotcaller.config.settings import Settings
from shotcaller.errors import ShotcallerError
from shotcaller.jobs import executors
from shotcaller.jobs.executors import MAX_LOCAL_SECONDS, JobProfile, choose_engine, choose_executor

LONG_JOB = {"estimated_seconds": MAX_LOCAL_SECONDS + 1}


def generate_answers(selections):
    return ["red"] * len(selections)


@pytest.mark.parametrize(
    ("keywords", "profile", "expected"),
    [
        ({}, {}, "local"),
        ({}, {"estimated_seconds": MAX_LOCAL_SECONDS, "gpu_worker_count": 1}, "local"),
        ({}, LONG_JOB, "ray"),
        ({}, {"follows_crash": True}, "ray"),
        ({}, {"uses_vllm": True}, "ray"),
        ({}, {"gpu_worker_count": 2}, "ray"),
        ({"workers": 1}, {"gpu_worker_count": 2}, "local"),
        ({"workers": 2}, {}, "ray"),
        ({"engine": "vllm"}, {}, "ray"),
        ({"executor": "ray"}, {}, "ray"),
        ({"executor": "local"}, {**LONG_JOB, "follows_crash": True, "gpu_worker_count": 2}, "local"),
        ({}, {**LONG_JOB, "is_in_memory": True}, "local"),
        ({"workers": 2}, {"is_in_memory": True}, "ray"),
        ({"generator": generate_answers}, {**LONG_JOB, "follows_crash": True}, "local"),
        ({"generator": generate_answers, "executor": "ray"}, {}, "ray"),
    ],
)
def test_the_executor_follows_the_settings_and_the_profile(keywords, profile, expected):
    assert choose_executor(Settings(**keywords), JobProfile(**profile)).name == expected


@pytest.mark.parametrize(
    ("keywords", "is_in_memory", "expected"),
    [
        ({}, False, "ray"),
        ({"executor": "local"}, False, "local"),
        ({"generator": generate_answers}, False, "local"),
        ({}, True, "local"),
    ],
)
def test_a_cluster_is_used_unless_the_job_must_stay_in_this_process(monkeypatch, keywords, is_in_memory, expected):
    monkeypatch.setattr(executors, "uses_cluster", lambda: True)
    assert choose_executor(Settings(**keywords), JobProfile(is_in_memory=is_in_memory)).name == expected


@pytest.mark.parametrize(("keywords", "option"), [({"workers": 2}, "workers=2"), ({"engine": "vllm"}, "engine='vllm'")])
def test_the_local_executor_rejects_a_setting_that_needs_ray(keywords, option):
    with pytest.raises(ShotcallerError, match=f"`executor` must be 'ray' for `{option}`, got 'local'"):
        choose_executor(Settings(executor="local", **keywords), JobProfile())


@pytest.mark.parametrize(
    ("keywords", "device", "is_local", "expected"),
    [
        ({}, "cuda", False, "vllm"),
        ({}, "cuda", True, "transformers"),
        ({}, "cpu", False, "transformers"),
        ({"engine": "transformers"}, "cuda", False, "transformers"),
        ({"engine": "openai", "generator": "a-model"}, "cuda", False, "openai"),
        ({"labels": True}, "cuda", False, None),
        ({"generator": generate_answers}, "cuda", False, None),
    ],
)
def test_vllm_is_the_default_engine_only_for_ray_on_a_gpu(monkeypatch, keywords, device, is_local, expected):
    monkeypatch.setattr(executors, "find_spec", lambda _: True)
    assert choose_engine(Settings(**keywords), device, is_local=is_local) == expected
