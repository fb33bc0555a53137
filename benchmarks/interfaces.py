"""Times `Selector` and the commands on small and large inputs, and shows how much time is spent outside the model."""

import argparse
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import synthetic
from measurement import print_table_row, run_shotcaller, time_call

from shotcaller import Selector
from shotcaller.data.readers import read_records


@dataclass(frozen=True)
class Case:
    """The sizes and the settings of one row of the table."""

    pool_size: int
    query_count: int
    word_range: tuple[int, int] = (10, 20)  # The minimum and maximum number of words in a demonstration.
    settings: dict[str, Any] = field(default_factory=dict)


CASES = {
    "one query": Case(1000, 1),
    "100,000 queries": Case(1000, 100_000),
    "100,000 queries, bm25": Case(1000, 100_000, settings={"select": "bm25"}),
    "10-token demonstrations, `first`": Case(1000, 2000, (3, 5), {"order": "first"}),
    "4,000-token demonstrations, `first`": Case(20, 10, (3900, 4100), {"order": "first", "shots": 2}),
    "32 shots": Case(1000, 5000, settings={"shots": 32}),
    "32 shots, `first`": Case(1000, 20, settings={"shots": 32, "order": "first"}),
    "`exhaustive`, 4 of 6": Case(1000, 50, settings={"shots": 4, "order": "exhaustive"}),
    "`--labels`": Case(1000, 5000, settings={"labels": True}),
    "`mmr`, 50,000 rows": Case(50_000, 2000, settings={"select": "mmr"}),
    "`dpp`, 50,000 rows": Case(50_000, 2000, settings={"select": "dpp"}),
    "`answer-aware`, 50,000 rows": Case(50_000, 2000, settings={"select": "answer-aware"}),
    "`auto`": Case(1000, 100, settings={"select": "auto"}),
}
COLUMNS = [
    "case",
    "`Selector()`, s",
    "`select`, s",
    "outside the model, ms a query",
    "`shotcaller select`, s",
    "`run`, s",
]


def measure_case(case: Case, model: Path | str, encoder: Path, directory: Path) -> list[str]:
    """Return the table cells of `case`, run with `model` and `encoder` in the empty `directory`."""
    pool_path = synthetic.write_rows(directory / "pool.csv", case.pool_size, 0, case.word_range)
    queries_path = synthetic.write_rows(directory / "queries.csv", case.query_count, 1)
    settings = {"model": model, "encoder": encoder, "index": directory / "index", **case.settings}
    constructor_seconds, selector = time_call(Selector, pool_path, **settings)
    queries = [record["input"] for record in read_records(queries_path)]
    select_seconds, model_seconds = _time_selection(selector, queries)
    overhead_milliseconds = 1e3 * (select_seconds - model_seconds) / case.query_count
    cells = [f"{constructor_seconds:.1f}", f"{select_seconds:.2f}", f"{overhead_milliseconds:.2f}"]

    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
    for command in ("select", "run"):
        usage = run_shotcaller(
            command, *flags, "--pool", pool_path, "--queries", queries_path, "--out", directory / command
        )
        cells.append(f"{usage.seconds:.0f}")
    return cells


def _time_selection(selector: Selector, queries: list[str]) -> tuple[float, float]:
    """Return the seconds to select for `queries`, and the part of them during which a forward pass was running."""
    intervals = []
    if selector.settings.needs_index or selector.settings.scores_prompts:
        runner = selector._runtime.get_engine(selector._pipeline.config.checkpoint).runner
        compute_hidden_states = runner.compute_hidden_states

        def record_interval(*args: Any) -> Any:
            start_time = time.perf_counter()
            states = compute_hidden_states(*args)
            intervals.append((start_time, time.perf_counter()))
            return states

        runner.compute_hidden_states = record_interval
    seconds = time_call(selector.select, queries).seconds
    return seconds, _measure_union(intervals)


def _measure_union(intervals: list[tuple[float, float]]) -> float:
    """Return the total length of `intervals`, counting overlaps once. Forward passes on a CPU run concurrently."""
    total_length = 0.0
    covered_until = 0.0
    for start, end in sorted(intervals):
        total_length += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total_length


def main() -> None:
    """Print a table row for each case that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="(default: a tiny random one, so that the other costs are visible)")
    parser.add_argument("--case", action="append", default=[], help="run only the cases whose name contains this")
    args = parser.parse_args()
    print_table_row(*COLUMNS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model = args.model or synthetic.save_tiny_model(Path(temporary_directory, "model"))
        encoder = synthetic.save_tiny_encoder(Path(temporary_directory, "encoder"))
        for name, case in CASES.items():
            if not args.case or any(substring in name for substring in args.case):
                case_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
                print_table_row(name, *measure_case(case, model, encoder, case_directory))


if __name__ == "__main__":
    main()
