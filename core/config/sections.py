"""Declares every setting once, in sections. Flags, keywords, config files and stored runs all use these names.

A default of None depends on the task, the pool, the model or the machine, and is filled in by `resolve_config`.
"""

from functools import partial
from typing import Any

from shotcaller.config.fields import OptionModel, option
from shotcaller.config.retriever_specs import RETRIEVERS
from shotcaller.graders.base import DEFAULT_GRADER_TIMEOUT
from shotcaller.graders.registry import ANSWER_FORMATS
from shotcaller.orders.criteria import CRITERIA
from shotcaller.orders.permutations import ORDERS
from shotcaller.prompts.task import DEFAULT_TEMPLATE_DATE
from shotcaller.prompts.task_loader import PRESET_PATHS

AUTO = "auto"
MAX_SHOTS = 10_000

selection_option = partial(option, stage="selection")
generation_option = partial(option, stage="generation")


class ModelSettings(OptionModel):
    """The language model that selects demonstrations and, by default, generates."""

    model: str = selection_option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or directory")
    trust_remote_code: bool = option(False, "let a model or an encoder run its own code")
    dtype: str | None = selection_option(
        None,
        "precision (default: the checkpoint's on a GPU, float32 on a CPU)",
        choices=("float32", "bfloat16", "float16"),
    )
    fp8: bool = selection_option(False, "score with 8-bit matrix products: faster on a recent GPU, and less exact")


class TaskSettings(OptionModel):
    """The columns of the data, and how answers are graded."""

    task: str | dict[str, Any] = selection_option(
        "plain", f"columns, prompt format and grader: a YAML file, or {', '.join(PRESET_PATHS)}"
    )
    grader: str | None = option(
        None, f"FILE.py:FUNCTION, or {', '.join(ANSWER_FORMATS)} (default: the task's)", stage="grading"
    )
    grader_timeout: float = option(
        DEFAULT_GRADER_TIMEOUT,
        "seconds that your own grader may take for one output",
        stage="grading",
        minimum=0.01,
        maximum=1_000_000,
    )
    input: str | list[str] | None = selection_option(
        None, "input column; a.b is a nested column, a,b are two columns (default: input)"
    )
    output: str | None = selection_option(None, "answer column (default: output)")
    id: str | None = selection_option(None, "id column (default: the 0-based row number)")
    group: str | None = selection_option(None, "column that restricts each query to the demonstrations of its group")
    encoding: str | None = option(None, "encoding of the text files that are not Unicode (default: detected)")


class SelectionSettings(OptionModel):
    """How demonstrations are retrieved and ordered."""

    select: str = selection_option(
        "grads", "how demonstrations are retrieved; or your own retriever, as FILE.py:NAME", choices=(*RETRIEVERS, AUTO)
    )
    order: str = selection_option("ranked", "how demonstrations are ordered", choices=(*ORDERS, AUTO))
    criterion: str = selection_option("entropy", "how an order search chooses its result", choices=CRITERIA)
    shots: int = selection_option(3, "demonstrations in a prompt", minimum=0, maximum=MAX_SHOTS)
    candidates: int | None = selection_option(
        None, "retrieved rows that an order search draws from (default: 6, or --shots)", minimum=0, maximum=MAX_SHOTS
    )
    distinct: bool = selection_option(False, "exclude near-duplicates of the query and of other demonstrations")
    budget: int = selection_option(600, "prompts that --select auto may evaluate", minimum=1)
    train_budget: int = selection_option(2000, "prompts that a trained retriever may evaluate", minimum=1)
    encoder: str = selection_option(
        "sentence-transformers/all-MiniLM-L6-v2", "sentence encoder: Hub id, directory or FILE.py:NAME"
    )
    layer: int = selection_option(-1, "layer that GradS reads, from 0; a negative value counts from the end")
    pooling: str | None = selection_option(
        None, "tokens that GradS reads (default: mean; last for grads-literal)", choices=("mean", "last")
    )
    without: str | None = selection_option(None, "term that GradS omits", choices=("similarity", "information"))
    seed: int = selection_option(0, "seed of every random draw")


class PromptSettings(OptionModel):
    """The format and the token budget of a prompt, and what the model scores after it."""

    instruction: str | None = selection_option(None, "text at the start of every prompt (default: the task's)")
    chat: bool | None = selection_option(None, "use the model's chat template (default: the task's)")
    thinking: bool = selection_option(False, "let a reasoning model think first; implies --chat")
    date: str | None = selection_option(
        None, f"date for a chat template that writes today's, as YYYY-MM-DD (default: {DEFAULT_TEMPLATE_DATE})"
    )
    context: int | None = selection_option(
        None, "token budget for prompt plus output (default: the model's)", minimum=2
    )
    max_new_tokens: int | None = selection_option(
        None, "maximum output length (default: from the pool's answers)", minimum=1
    )
    labels: bool = selection_option(False, "answer with the most likely of the pool's answers instead of generating")
    likelihood: bool = selection_option(False, "also measure the likelihood of each query's gold answer")


class GenerationSettings(OptionModel):
    """What answers the prompts, and how it samples."""

    temperature: float = generation_option(0.0, "sampling temperature; 0 is greedy", minimum=0)
    stop: str | list[str] | None = generation_option(None, "stop string, instead of the task's; may be repeated")
    engine: str | None = generation_option(
        None,
        "generation backend (default: vllm if it is installed and there is a GPU)",
        choices=("vllm", "transformers", "openai"),
    )
    generator: str | None = generation_option(None, "another model to answer, or FILE.py:NAME (default: --model)")
    base_url: str | None = generation_option(
        None, "OpenAI-compatible server of the generator (default: OPENAI_BASE_URL, or OpenAI's)"
    )
    extra_body: str | None = generation_option(
        None, "JSON object to merge into each request to that server; null removes a field"
    )
    concurrency: int = option(8, "concurrent requests to that server", minimum=1)
    retries: int = option(4, "retries of a request after a transient failure", minimum=0)
    timeout: float = option(600.0, "timeout of one request, in seconds", minimum=0.1)


class ExecutionSettings(OptionModel):
    """Where and how a job runs."""

    limit: int | None = option(None, "use only the first N queries", minimum=1)
    index: str | None = option(
        None, "directory of the stored embeddings (default: the user's cache; next to --out on a cluster)"
    )
    index_memory: float | None = option(
        None,
        "GiB of embeddings for each worker; a larger pool is sharded (default: a quarter of what the weights leave)",
        minimum=0,
    )
    device: str | None = option(None, "(default: cuda if it is available)", choices=("cpu", "cuda"))
    executor: str | None = option(
        None, "run in this process or on Ray (default: local for a short job with one worker)", choices=("local", "ray")
    )
    workers: int | None = option(
        None, "workers for each stage (default: enough for every GPU, or one for each machine)", minimum=1
    )
    gpus_per_worker: int | None = option(
        None, "GPUs that share one copy of the model (default: as many as it needs)", minimum=1
    )
    batch_size: int | None = option(None, "rows that a worker processes at a time", minimum=1)
    wait: float = option(1200.0, "seconds to wait for a cluster to provide a worker's node", minimum=0)
