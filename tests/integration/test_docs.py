"""Runs the manual's commands and examples, and checks its links."""

import json
import re
import shlex
import subprocess
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
from support import data, models, servers

import shotcaller
from shotcaller.config.fields import get_option_specs
from shotcaller.config.settings import Settings
from shotcaller.engine.revision import resolve_revision
from shotcaller.errors import format_flag
from shotcaller.jobs.cli import main
from shotcaller.serve.options import ServerOptions
from shotcaller.studies.options import StudyOptions

ROOT = Path(__file__).parents[2]
MANUAL_PAGES = sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CHANGELOG.md", "core/sample/README.md", *MANUAL_PAGES]
COMMAND_PATTERN = re.compile(r"^(?:    |\t)(?:\S+/|ray job submit .* -- )?((?:shotcaller|curl) .*)", re.MULTILINE)
PLACEHOLDERS = {"P": "pool.parquet", "Q": "queries.csv"}
PARTS_FILE = """
from support.custom_objects import OverlapRetriever as WordOverlap, copy_last_answer as generate_answers, encode_words
"""


def read_examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_commands(page):
    return COMMAND_PATTERN.findall((ROOT / page).read_text().replace("\\\n", ""))


@pytest.fixture
def bucket_url(tmp_path, monkeypatch, bucket):
    """Writes the files that the manual names to the working directory and to a bucket."""
    monkeypatch.chdir(tmp_path)
    pool = pd.DataFrame(data.make_records(40))
    queries = pd.DataFrame(data.make_records(2, seed=1))
    pool.to_parquet("pool.parquet")
    queries.to_csv("queries.csv", index=False)
    for name, frame in {"train": pool, "test": queries}.items():
        frame.set_axis(["text", "category"], axis=1).to_csv(f"{name}.csv", index=False)
    for name, frame in {"pool": pool, "queries": queries}.items():
        (bucket / f"{name}.parquet").write_bytes(frame.to_parquet())
    Path("outputs.jsonl").write_text(json.dumps({"response": "It is 4.", "answer": "#### 4"}))
    Path("parts.py").write_text(PARTS_FILE)
    return str(bucket)


def get_size_flags(arguments, tiny_model_path):
    """Return the flags that make the command `arguments` quick."""
    command = arguments[0]
    if command in ("grade", "reload"):
        return []
    if command == "serve":
        return ["--model", tiny_model_path]
    flags = ["--model", tiny_model_path, "--limit", "2"]
    if "auto" in arguments:  # it needs a model that is sometimes correct
        flags += ["--model", models.save_scripted_model([":", " red", "<|im_end|>"], "red"), "--budget", "60"]
    if "grads-table-2" in arguments:  # the trained retrievers have their own tests
        flags += ["--select", "bm25", "--small"]
    if "clusters" in arguments:
        flags += ["--shots", "4"]
    if command == "scale" and "--workers" in arguments:  # tests/ray covers several workers
        flags += ["--workers", "1"]
    return [*flags, "--executor", "local"]


@pytest.mark.parametrize("page", [page for page in ["Makefile", *PAGES] if read_commands(page)])
def test_the_commands_run(page, bucket_url, tiny_model_path, monkeypatch, request):
    endpoint_urls = []

    def serve_without_ray(pool, settings, _):
        endpoint = servers.start_endpoint(pool, **settings.to_keywords())
        endpoint_urls.append(endpoint.__enter__().url)
        request.addfinalizer(lambda: endpoint.__exit__(None, None, None))

    monkeypatch.setattr("shotcaller.jobs.commands.serve.run_server", serve_without_ray)
    monkeypatch.setattr("shotcaller.studies.clusters.PLOTTED_LAYER_COUNT", 2)
    for index, command in enumerate(read_commands(page)):
        command = command.replace("s3://my-bucket", bucket_url).replace("100,1000,10000", "10,40")
        command = command.replace("$$(date +%Y%m%d-%H%M%S)", "")
        if endpoint_urls:
            command = command.replace("http://127.0.0.1:8000", endpoint_urls[-1])
        placeholders = PLACEHOLDERS | {"DIR": f"out-{index}"}
        program, *arguments = (placeholders.get(argument, argument) for argument in shlex.split(command))
        if program == "curl":
            assert endpoint_urls
            assert json.loads(subprocess.check_output([program, "-s", "--noproxy", "*", *arguments]))["demo_ids"]
        else:
            assert main([*arguments, *get_size_flags(arguments, tiny_model_path)]) == 0, command


@pytest.mark.parametrize(
    ("page", "expected_outputs"),
    [
        ("README.md", ["Output:(.|\n)*exact match"]),
        ("docs/api.md", ["Output:\n.*'queue'", "exact match(.|\n)*Output:", "zero-shot"]),
        ("docs/components.md", ["exact match +[1-9]", "Output:"]),
        ("docs/usage.md", ["Output:"]),
        ("docs/integrations.md", ["bell is", "bell is"]),
    ],
)
def test_the_python_examples_run(page, expected_outputs, tiny_model_path, monkeypatch, capsys):
    if page != "docs/usage.md":  # one page is enough to cover the default model
        monkeypatch.setattr(
            "shotcaller.engine.checkpoint.resolve_revision", lambda _: resolve_revision(tiny_model_path)
        )
    for example, pattern in zip(read_examples(page), expected_outputs, strict=True):
        exec(example, {})
        assert re.search(pattern, capsys.readouterr().out)


def test_the_example_task_and_grader_work(tmp_path, tiny_model_path):
    (task,) = read_examples("docs/tasks.md", "yaml")
    (grader_source,) = read_examples("docs/tasks.md")
    (tmp_path / "my_grader.py").write_text(grader_source)
    (tmp_path / "task.yaml").write_text(task + "grader: my_grader.py:score\n")
    record = {"question": "How many?", "dialect": "SQLite", "schema": "t(a)", "sql": "SELECT 1"}
    selector = shotcaller.Selector([record], model=tiny_model_path, task=tmp_path / "task.yaml", shots=1)
    (selection,) = selector.select([record | {"question": "Which?"}])
    assert selection.prompt.endswith(
        "t(a)\n\nQuestion: How many? (in SQLite)\nSQL: SELECT 1\n\nQuestion: Which? (in SQLite)\nSQL:"
    )
    query = shotcaller.Example(0, record_json='{"accepted": "y|yes"}')
    assert selector.settings.load_task().grader.grade_output(" Yes", query).is_correct


def test_the_example_retriever_works(tiny_model_path):
    namespace = {}
    exec(read_examples("docs/components.md")[0], namespace)
    pool = data.convert_pairs(("red bike", "a"), ("red bike bell", "b"), ("tiny", "c"), ("bell", "d"))
    selector = shotcaller.Selector(pool, model=tiny_model_path, shots=2, select=namespace["WordOverlap"]())
    assert selector.select(["red bike bell"])[0].demo_ids == [3, 0]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("model", "page"), [(Settings, "usage"), (ServerOptions, "serving"), (StudyOptions, "studies")]
)
def test_every_setting_is_documented(model, page):
    manual = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in get_option_specs(model) if not re.search(f"{format_flag(name)}[` ]", manual)] == []


def test_every_public_name_is_in_the_api_reference():
    reference = (ROOT / "docs/api.md").read_text()
    names = [*shotcaller.__all__, *(field.name for field in fields(shotcaller.Selection))]
    assert [name for name in names if f"`{name}`" not in reference] == []
