"""Hugging Face data sets as pools and queries, in memory and on a scripted hub."""

import hashlib
import os
import subprocess
import sys

import datasets
import pytest
from support import data
from support.openai_server import run_scripted_server

from shotcaller import Selector, ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool

HUB_FILES = {"train.csv": b"input,output\na,007\n", "test.csv": b"input,output\nb,8\n"}
COMMIT = "a" * 40
# The hub's client reads HF_ENDPOINT when it is imported, so this runs in a new process.
READ_SCRIPT = """
import sys, datasets
from shotcaller.data.readers import read_records
datasets.config.USE_PARQUET_EXPORT = False
for url in sys.argv[1:]:
    try:
        print(list(read_records(url, split="test")))
    except ValueError as error:
        print(error)
"""


def test_dataset_in_any_format_is_pool_and_queries(tiny_model_path):
    records = [record | {"output": index % 3} for index, record in enumerate(data.make_records(9))]
    dataset = datasets.Dataset.from_list(records)
    expected = Selector(records, model=tiny_model_path).select(records[:2])
    for pool in (dataset, dataset.with_format("torch"), dataset.to_iterable_dataset(), dataset.to_pandas()):
        assert Selector(pool, model=tiny_model_path).select(dataset.take(2)) == expected

    indices = [8, 3, 5]
    expected = Selector([records[index] for index in indices], model=tiny_model_path).select(["a"])
    assert Selector(dataset.select(indices), model=tiny_model_path).select(["a"]) == expected
    with pytest.raises(ShotcallerError, match="DatasetDict"):
        Selector(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["pos", "neg"]),
        ({"output": "tags", "grader": "json"}, ['["neg", "pos"]', '["pos"]', '["neg"]']),
        ({"task": {"names": ["bad", "good"]}}, ["good", "bad"]),
        ({"task": {"output": "{{ ['x', 'y'][output] }}"}}, ["y", "x"]),
    ],
)
def test_a_class_label_is_its_name_and_minus_one_is_no_answer(tmp_path, settings, expected):
    label = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features(input=datasets.Value("string"), output=label, tags=datasets.List(label))
    columns = {"input": ["a", "b", "c"], "output": [1, -1, 0], "tags": [[0, 1], [1], [0]]}
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.to_parquet(tmp_path / "pool.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), dataset.data.table, tmp_path / "pool.parquet"):
        pool = read_pool(source, Settings(shots=0, **settings), keep_records=True)
        assert [example.output for example in pool] == expected
        assert pool[0].record == dataset[0]


def handle_hub_request(request):
    path = request.path.partition("?")[0]
    repository = "/api/datasets/we/set"
    entries = [
        {"type": "file", "path": name, "size": len(content), "oid": COMMIT} for name, content in HUB_FILES.items()
    ]
    if path in (repository, f"{repository}/revision/main", f"{repository}/revision/{COMMIT}"):
        return 200, {"id": "we/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in HUB_FILES]}
    if path == f"{repository}/tree/{COMMIT}":
        return 200, entries
    if path.startswith(f"{repository}/paths-info"):
        return 200, [entry for entry in entries if entry["path"].encode() in request.body]
    content = HUB_FILES.get(path.rpartition("/")[2])
    if content and path.startswith("/datasets/we/set/resolve/"):
        return 200, content, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
    return 404, {}, {"X-Error-Code": "EntryNotFound" if "/we/set" in path else "RepoNotFound"}


def test_hub_urls(tmp_path):
    paths = ["datasets/we/set/train.csv", "datasets/we/set", "we/set?split=train", "we/no/a.csv", "we/set?splt=a"]
    with run_scripted_server(handle_hub_request) as hub_url:
        environment = os.environ | {"HF_ENDPOINT": hub_url, "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", READ_SCRIPT, *(f"hf://{path}" for path in paths)]
        output = subprocess.check_output(command, env=environment, text=True)
    file_records, test_split, train_split, missing_error, misspelled_error = output.splitlines()
    assert file_records == str([{"input": "a", "output": "007"}])
    assert test_split == str([{"input": "b", "output": 8}])
    assert train_split == str([{"input": "a", "output": 7}])
    assert "cannot be fetched" in missing_error
    assert "the nearest is 'split'" in misspelled_error
