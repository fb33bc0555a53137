"""The public data sets that the benchmarks use, read from their publishers' files."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shotcaller.config.settings import Settings
from shotcaller.config.sources import build_column_mappings
from shotcaller.data.readers import read_examples, read_records

DATA_HELP = "directory laid out as docs/results.md describes"

# The files of the "train" and "test" splits of each preset.
FILES = {
    "trec": ("trec/train.txt.gz", "trec/test.txt.gz"),
    "banking77": ("banking77/train.csv.gz", "banking77/test.csv.gz"),
    "sst2": ("sst2/stsa.binary.train.txt.gz", "sst2/stsa.binary.test.txt.gz"),
    "language-id": ("language_identification/valid.csv.gz", "language_identification/test.csv.gz"),
    "gsm8k": ("gsm8k/train.jsonl.gz", "gsm8k/test.jsonl.gz"),
    "addsub": ("addsub/AddSub.json.gz", "addsub/AddSub.json.gz"),
    "commonsense-qa": ("commonsense_qa/train_rand_split.jsonl.gz", "commonsense_qa/dev_rand_split.jsonl.gz"),
}


def sample_records(data_directory: Path, preset: str, split: str, count: int) -> list[Any]:
    """Return a fixed sample of `count` records of `split`. If `preset` has one file, every fifth record is "test"."""
    train_file, test_file = FILES[preset]
    is_test = split == "test"
    records = list(read_records(data_directory / (test_file if is_test else train_file)))
    if train_file == test_file:
        records = [record for index, record in enumerate(records) if (index % 5 == 0) == is_test]
    return random.Random(0).sample(records, count)


def sample_plain_records(data_directory: Path, preset: str, split: str, count: int) -> list[dict[str, Any]]:
    """Return the same sample as `sample_records`, converted to the columns "input" and "output"."""
    settings = Settings(task=preset)
    mappings = build_column_mappings(settings, settings.load_task())
    examples = read_examples(sample_records(data_directory, preset, split, count), mappings)
    return [{"input": example.input, "output": example.output} for example in examples]


def write_splits(
    data_directory: Path,
    preset: str,
    pool_size: int,
    query_count: int,
    output_directory: Path,
    sample_split: Callable[[Path, str, str, int], list[Any]] = sample_plain_records,
) -> tuple[Path, Path]:
    """Write a pool and queries, drawn by `sample_split`, to `output_directory`, and return their paths."""
    output_directory.mkdir(parents=True, exist_ok=True)
    pool_path = output_directory / f"{preset}-pool.json"
    pool_path.write_text(json.dumps(sample_split(data_directory, preset, "train", pool_size)))
    queries_path = output_directory / f"{preset}-queries.json"
    queries_path.write_text(json.dumps(sample_split(data_directory, preset, "test", query_count)))
    return pool_path, queries_path
