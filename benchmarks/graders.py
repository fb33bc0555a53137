"""Measures how often `shotcaller grade` agrees with the publishers' grades of their models' outputs."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from shotcaller.data.readers import read_records
from shotcaller.jobs import cli


class GradedOutput(NamedTuple):
    """A model's output, with its gold answer and the publisher's grade."""

    output: str
    gold: str
    is_correct: bool


def read_gsm8k(directory: Path) -> Iterator[GradedOutput]:
    """Yield the example solutions of GSM8K, from the file in `directory`."""
    for record in read_records(directory / "gsm8k_example_model_solutions.jsonl.gz"):
        for value in record.values():
            if isinstance(value, dict):  # one model's solution
                yield GradedOutput(value["solution"], record["ground_truth"], value["is_correct"])


def read_math(directory: Path) -> Iterator[GradedOutput]:
    """Yield Qwen2.5-Math's outputs for MATH, from the file in `directory`."""
    for record in read_records(directory / "math_qwen2.5_math_cot_100.jsonl.gz"):
        for output, is_correct in zip(record["response"], record["score"], strict=True):
            yield GradedOutput(output, record["solution"], is_correct)


def read_mmlu_pro(directory: Path) -> Iterator[GradedOutput]:
    """Yield Llama 3.1's outputs for MMLU-Pro, from the file in `directory`."""
    for record in read_records(directory / "mmlu_pro_Meta-Llama-3_1-8B-Instruct_5shots_sample1500.jsonl.gz"):
        yield GradedOutput(record["generated_text"], record["answer"], record["pred"] == record["answer"])


READERS = {"gsm8k": read_gsm8k, "math": read_math, "mmlu-pro": read_mmlu_pro}


def grade_outputs(task: str, cases: list[GradedOutput]) -> list[dict[str, Any]]:
    """Grade `cases` with the preset `task` through the command line, and return the result rows."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "outputs.json"
        path.write_text(json.dumps([{"reply": case.output, "gold": case.gold} for case in cases]))
        cli.main(["grade", str(path), "--task", task, "--prediction", "reply", "--gold", "gold", "--out", directory])
        return pq.read_table(Path(directory) / "results").to_pylist()


def main() -> None:
    """Print the agreement for each data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory laid out as docs/results.md describes")
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    arguments = parser.parse_args()
    for task, read_cases in READERS.items():
        cases = list(read_cases(arguments.data / "graded"))
        results = grade_outputs(task, cases)
        mismatches = [
            result for result, case in zip(results, cases, strict=True) if result["correct"] != case.is_correct
        ]
        agreement = 1 - len(mismatches) / len(cases)
        print(f"{task}: agrees on {agreement:.2%}, all but {len(mismatches)} of {len(cases)}\n")
        if arguments.show:
            for result in mismatches:
                print(result["correct"], result["answer"], "|", result["gold"], "|", repr(result["output"][-200:]))


if __name__ == "__main__":
    main()
