"""Measures time and memory at one input size and at ten times that, and how quickly oversized inputs are rejected."""

import argparse
import csv
import gzip
import json
import random
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import synthetic
from measurement import print_table_row, time_call

from shotcaller import Selector, ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool

WORDS = ["où", "est", "ma", "carte", "the", "card", "has", "not", "arrived", "yet", "lost", "my", "pin"]

type Operation = Callable[[], object]


def make_records(count: int, word_count: int = 15) -> list[dict[str, str]]:
    """Return `count` distinct records whose inputs have `word_count` words."""
    generator = random.Random(0)
    return [
        {"input": f"{index} {' '.join(generator.choices(WORDS, k=word_count))}", "output": str(index % 7)}
        for index in range(count)
    ]


def write_records(path: Path, records: list[dict[str, Any]], encoding: str = "utf-8") -> Path:
    """Write `records` in the format that the extension of `path` names, and return `path`."""
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
        workbook.save(path)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file).writerows(rows)
    return path


def _prepare_reading(path: Path) -> Operation:
    return partial(read_pool, path, Settings())


def _prepare_rows(directory: Path, size: int, *, extension: str = "csv", encoding: str = "utf-8") -> Operation:
    return _prepare_reading(write_records(directory / f"pool.{extension}", make_records(size), encoding))


def _prepare_chats(directory: Path, size: int) -> Operation:
    chats = []
    for record in make_records(size):
        messages = [{"role": "user", "content": record["input"]}, {"role": "assistant", "content": record["output"]}]
        chats.append({"messages": messages})
    return _prepare_reading(write_records(directory / "pool.jsonl", chats))


def _prepare_shards(directory: Path, size: int) -> Operation:
    records = make_records(100 * size)
    for index in range(size):
        write_records(directory / f"part-{index}.csv", records[100 * index : 100 * (index + 1)])
    return _prepare_reading(directory)


def _prepare_long_cells(directory: Path, size: int) -> Operation:
    return _prepare_reading(write_records(directory / "pool.csv", make_records(10, word_count=size)))


def _prepare_selection(pool_size: int, query_count: int, **settings: Any) -> Operation:
    pool = make_records(pool_size)
    queries = [record["input"] + "?" for record in make_records(query_count)]
    return lambda: Selector(pool, select="bm25", **settings).select(queries)


def measure_operation(operation: Operation) -> tuple[float, float]:
    """Return the seconds of `operation`, and the peak MiB of its Python and NumPy objects.

    The memory comes from a second run, because tracing allocations is slow.
    """
    seconds = time_call(operation).seconds
    tracemalloc.start()
    operation()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak_bytes / 2**20


def report_scaling(directory: Path) -> None:
    """Print the time and the memory of each case at two sizes, with its files under `directory`."""
    model = synthetic.save_tiny_model(directory / "model")
    warm_up = _prepare_selection(9, 1, model=model)
    warm_up()

    def prepare_many_shots(_directory: Path, size: int) -> Operation:
        return _prepare_selection(10_000, 10, model=model, shots=size, context=2048)

    cases: dict[str, tuple[int, Callable[[Path, int], Operation]]] = {
        "rows of CSV": (20_000, _prepare_rows),
        "rows in UTF-16": (20_000, partial(_prepare_rows, encoding="utf-16")),
        "rows in Windows-1252": (20_000, partial(_prepare_rows, encoding="cp1252")),
        "rows of Parquet": (20_000, partial(_prepare_rows, extension="parquet")),
        "rows of a workbook": (10_000, partial(_prepare_rows, extension="xlsx")),
        "chats": (10_000, _prepare_chats),
        "shards of 100 rows": (200, _prepare_shards),
        "words in each of 10 cells": (80_000, _prepare_long_cells),
        "shots, cut to a context of 2,048": (1000, prepare_many_shots),
    }
    print_table_row("input", "size", "s", "MiB", "time at 10x the size", "memory at 10x the size")
    for name, (size, prepare_case) in cases.items():
        seconds, mib = measure_operation(prepare_case(Path(tempfile.mkdtemp(dir=directory)), size))
        large_seconds, large_mib = measure_operation(prepare_case(Path(tempfile.mkdtemp(dir=directory)), 10 * size))
        ratios = (f"{large_seconds / seconds:.1f}x", f"{large_mib / mib:.1f}x")
        print_table_row(name, f"{size:,}", f"{seconds:.2f}", f"{mib:.0f}", *ratios)


def report_rejections(directory: Path) -> None:
    """Print the time to reject each oversized input, with its files under `directory`."""
    long_line_path = directory / "long-line.csv.gz"
    long_line_path.write_bytes(gzip.compress(b"x" * 2**24) * 640)
    nested_path = directory / "nested.json"
    nested_path.write_text("[" * 10**7)
    cases = {
        "a line of 10 GiB": _prepare_reading(long_line_path),
        "ten million levels": _prepare_reading(nested_path),
        "a million shots": _prepare_selection(9, 1, shots=10**6),
        "8 of 30, exhaustive": _prepare_selection(30, 1, shots=8, candidates=30, order="exhaustive"),
    }
    for name, operation in cases.items():
        start_time = time.perf_counter()
        try:
            operation()
        except ShotcallerError:
            print(f"{name}: rejected in {time.perf_counter() - start_time:.2f} s")
        else:
            raise SystemExit(f"{name} was not rejected")


def main() -> None:
    """Run both reports."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_scaling(Path(temporary_directory))
        report_rejections(Path(temporary_directory))


if __name__ == "__main__":
    main()
