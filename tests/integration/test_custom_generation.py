"""A user's generator in a job and in `auto`."""

from collections import Counter
from pathlib import Path

from support import data
from support.commands import run_command, run_job

from shotcaller import Selector

# It answers with the `note` column of the last demonstration, and fails on its second call while `quota` exists.
GENERATOR_SOURCE = """
from pathlib import Path

DIRECTORY = Path(__file__).parent

def generate_answers(selections):
    log = DIRECTORY / "batch_sizes"
    if log.exists() and (DIRECTORY / "quota").exists():
        raise RuntimeError("quota exceeded")
    with log.open("a") as file:
        print(len(selections), file=file)
    return [selection.records[-1]["note"] + "\\nInput: more" for selection in selections]
"""


def test_job_keeps_finished_batches_when_the_generator_fails(job_flags, tmp_path, capsys, forbid_model_loading):
    pool = [record | {"note": f"note {index}"} for index, record in enumerate(data.make_records(12))]
    data.write_csv(Path(job_flags["pool"]), pool)
    (tmp_path / "generator.py").write_text(GENERATOR_SOURCE)
    (tmp_path / "quota").touch()
    flags = job_flags | {"select": "bm25", "generator": f"{tmp_path}/generator.py:generate_answers", "batch_size": 3}

    assert run_command("run", **flags) == 2
    assert "generate_answers failed (RuntimeError: quota exceeded)" in capsys.readouterr().err

    (tmp_path / "quota").unlink()
    results, summary = run_job("run", **flags)
    assert (tmp_path / "batch_sizes").read_text().split() == ["3", "3", "1"]
    assert [result["output"] for result in results] == [f"note {result['demo_ids'][-1]}" for result in results]
    assert all(result["whole_output"].endswith("\nInput: more") for result in results)
    assert (summary["failed"], summary["went_on"]) == (0, 7)
    assert summary["tokens"]["output"] >= 7


def test_auto_chooses_with_a_users_generator(tiny_model_path):
    pool = [{"input": text, "output": "yes" if "tiger" in text else "no"} for text in data.make_inputs(30)]
    received = []

    def answer_with_majority(selections):
        received.extend(selections)
        counts = [Counter(record["output"] for record in selection.records) for selection in selections]
        return [count.most_common(1)[0][0] for count in counts]

    selector = Selector(
        pool, model=tiny_model_path, select="auto", order="ranked", budget=60, generator=answer_with_majority
    )

    assert selector.auto["prompts"] == len(received) > 0
    assert all(selection.records == [pool[index] for index in selection.demo_ids] for selection in received)
