"""The lm-evaluation-harness adapter on the harness's own task definitions, with local rows."""

import random
from pathlib import Path

import datasets
import lm_eval
import pytest
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml
from support import data, models

from shotcaller import ShotcallerError
from shotcaller.integrations.lm_eval import SelectingTask

TASK_DIRECTORY = Path(lm_eval.__file__).parent / "tasks"
SHOTS = 2
ROW_COUNT = 5
LETTERS = list("ABCDE")

# The columns of each task that differ from those of `build_row`, given a distinct text.
STOCK_TASKS = {
    "gsm8k/gsm8k": lambda text: {"answer": f"{text} {{x}}\n#### 4"},
    "gsm8k/gsm8k-cot": lambda text: {"answer": f"{text}\n#### 4"},
    "arc/arc_easy": lambda text: {"choices": {"text": list_options(text), "label": LETTERS}},
    "arc/arc_challenge_chat": lambda text: {"choices": {"text": list_options(text), "label": LETTERS}},
    "openbookqa/openbookqa": lambda text: {
        "question_stem": text,
        "choices": {"text": list_options(text), "label": LETTERS},
    },
    "hellaswag/hellaswag": lambda text: {
        "activity_label": "Cooking",
        "ctx_a": text,
        "ctx_b": "he",
        "endings": list_options(text),
    },
    "winogrande/default": lambda text: {"sentence": f"{text} _ fell.", "option1": "Al", "option2": "Bo", "answer": "2"},
    "piqa/piqa": lambda text: {"goal": text, "sol1": "Push it.", "sol2": "Pull it."},
    "super_glue/boolq/default": lambda text: {"passage": text},
    "super_glue/copa/default": lambda text: {"question": "cause", "choice1": "It fell.", "choice2": "It rose."},
    "glue/mnli/default": lambda text: {},
    "xnli/xnli_en": lambda text: {},
    "blimp/wh_island": lambda text: {"sentence_good": text, "sentence_bad": text[::-1]},
    "triviaqa/default": lambda text: {"answer": {"aliases": list_options(text)}},
    "nq_open/nq_open": lambda text: {"answer": list_options(text)},
    "lambada/lambada_openai": lambda text: {"text": f"{text} end"},
    "sciq/sciq": lambda text: (
        {"support": "", "correct_answer": text} | {f"distractor{number}": str(number) for number in (1, 2, 3)}
    ),
    "mmlu/default/mmlu_anatomy": lambda text: {"choices": list_options(text)[:4], "answer": 0},
    "mmlu_pro/mmlu_pro_biology": lambda text: {
        "options": list_options(text),
        "answer": "B",
        "cot_content": "A: Let's think step by step. The answer is (B).",
        "category": "biology",
    },
    "bbh/cot_fewshot/boolean_expressions": lambda text: {"input": text, "target": "True"},
    "gpqa/n_shot/gpqa_main_n_shot": lambda text: (
        {"Question": text, "Correct Answer": f"{text} 0"}
        | {f"Incorrect Answer {number}": f"{text} {number}" for number in (1, 2, 3)}
    ),
}


class ReplayRetriever:
    """Ranks the pool indices in `shot_lists`, which has a list for each query, so that they keep their order."""

    def __init__(self, shot_lists):
        self.shot_lists = shot_lists

    def fit(self, examples):
        self.ids = [example.id for example in examples]

    def score(self, queries):
        shot_lists = [self.shot_lists[query.id] for query in queries]
        return [[shots.index(index) if index in shots else -1 for index in self.ids] for shots in shot_lists]


def list_options(text):
    return [f"{letter} of {text}" for letter in LETTERS]


def build_row(text):
    return {"question": text, "premise": f"{text}.", "hypothesis": "It is so", "label": 1, "answerKey": "B"}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    model = models.build_random_model("llama", vocab_size=49152, max_position_embeddings=2048)
    return models.save_model(model, tmp_path_factory.mktemp("model"))


def load_stock_config(name, **changes):
    """Return the task definition `name`, with local rows in each split."""
    config = load_yaml(TASK_DIRECTORY / f"{name}.yaml") | changes
    split_names = {split for key, split in config.items() if key.endswith("_split") and split}
    splits = {}
    for split in split_names:
        texts = [f"{split} {index} {data.WORDS[index]}" for index in range(ROW_COUNT)]
        splits[split] = datasets.Dataset.from_list([build_row(text) | STOCK_TASKS[name](text) for text in texts])
    if rng := getattr(config.get("process_docs"), "__globals__", {}).get("rng"):  # GPQA shuffles its choices
        rng.setstate(random.Random(0).getstate())
    return config | {"custom_dataset": lambda **_: splits, "num_fewshot": SHOTS, "metric_list": []}


def build_requests(task, **options):
    task.set_fewshot_seed(0)
    task.build_all_requests(**options)
    return [instance.arguments for instance in task.instances]


def build_selecting_task(name, settings, **changes):
    return SelectingTask(load_stock_config(name, **{"metadata": {"shotcaller": settings}} | changes))


@pytest.mark.parametrize("name", STOCK_TASKS)
def test_requests_equal_those_of_the_harness_given_its_shots(name, model_path):
    options = {}
    if "chat" in name:
        options = {
            "apply_chat_template": True,
            "fewshot_as_multiturn": True,
            "chat_template": lambda turns, **_: str(turns),
        }
    stock_task = ConfigurableTask(config=load_stock_config(name))
    sampler = stock_task.sampler
    sample_documents = sampler.sample
    shot_lists = []

    def record_shots(n, **_options):
        # The harness shows a document its own answer in some tasks that have one split, and the adapter never does.
        docs = sample_documents(n + 1)
        own_marker = f"{stock_task.config.test_split or stock_task.config.validation_split} {len(shot_lists)} "
        docs = [doc for doc in docs if own_marker not in str(doc)][:n]
        shot_lists.append([sampler.df.index(doc) for doc in docs])
        return docs

    sampler.sample = record_shots
    expected = build_requests(stock_task, **options)
    task = build_selecting_task(name, {"model": model_path, "select": ReplayRetriever(shot_lists), "order": "ranked"})
    assert build_requests(task, **options) == expected


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gsm8k/gsm8k", {"fewshot_split": "test", "fewshot_config": {"doc_to_text": "Solved: {{question}}"}}),
        (
            "gsm8k/gsm8k",
            {
                "fewshot_split": "test",
                "fewshot_config": {"doc_to_text": "{{question}} {{answer}}", "doc_to_target": ""},
            },
        ),
        ("gpqa/n_shot/gpqa_main_n_shot", {}),
    ],
    ids=["another text", "no target", "shuffled choices"],
)
def test_no_prompt_shows_its_own_document(name, changes, model_path):
    task = build_selecting_task(name, {"model": model_path, "select": "bm25"}, **changes)
    build_requests(task)
    for instance in task.instances:
        examples, _, _ = instance.arguments[0].rpartition("Question: ")
        shown_words = [word for word in data.WORDS if word in examples]
        assert len(shown_words) == SHOTS
        assert data.WORDS[instance.doc_id] not in shown_words


@pytest.mark.parametrize(("split", "shots"), [("train", ROW_COUNT + 1), ("test", ROW_COUNT)])
def test_too_many_shots_are_an_error(split, shots, model_path):
    task = build_selecting_task("gsm8k/gsm8k", {"model": model_path, "select": "bm25"}, fewshot_split=split)
    task.set_config("num_fewshot", shots)
    with pytest.raises(ShotcallerError, match=f"too few for num_fewshot={shots}"):
        build_requests(task)
