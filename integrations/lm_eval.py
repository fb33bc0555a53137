"""A task for lm-evaluation-harness that selects few-shot examples for each document.

It cannot be a sampler, because the harness passes the document to a sampler only if the examples come from the test
split.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shotcaller.errors import ShotcallerError
from shotcaller.imports import require_module
from shotcaller.integrations.record_selector import RecordSelector

require_module("lm_eval", "lm-eval")
from jinja2 import UndefinedError  # noqa: E402
from lm_eval.api.samplers import ContextSampler  # noqa: E402
from lm_eval.api.task import ConfigurableTask  # noqa: E402

BLANK_PLACEHOLDER = "-"  # the harness accepts a blank text or target, and a pool does not

type Document = dict[str, Any]


class _FixedSampler(ContextSampler):
    def sample(self, n: int, *_args: Any, **_kwargs: Any) -> list[Any]:
        return self.df


class SelectingTask(ConfigurableTask):
    """Reads the settings of `Selector` from `metadata: shotcaller:`. The harness still renders, requests and scores."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config={key: value for key, value in config.items() if key != "class"})
        self._pool_docs: list[Document] = self.sampler.df if hasattr(self, "sampler") else []
        self._iterated_docs: list[Document] = []
        self._selectors: dict[tuple[int, bool], _DocumentSelector] = {}

    def build_all_requests(self, **options: Any) -> None:
        """Build the requests with `options`, without the harness's cache, whose key lacks the selection settings."""
        super().build_all_requests(**(options | {"cache_requests": False}))
        self._selectors.clear()  # frees the model before the next task loads it

    def doc_iterator(self, **options: Any) -> Iterator[tuple[int, Document]]:
        """Iterate over the documents with `options`, and keep them so that one batched call can select for all.

        A second iteration could give other documents, because `process_docs` may shuffle their choices.
        """
        items = list(super().doc_iterator(**options))
        self._iterated_docs = [doc for _, doc in items]
        return iter(items)

    def fewshot_context(self, doc: Document, num_fewshot: int, **options: Any) -> Any:
        """Return the context of `doc` with `num_fewshot` selected examples. `options` are those of the harness."""
        if num_fewshot:
            uses_chat = bool(options.get("apply_chat_template") and options.get("fewshot_as_multiturn"))
            if (num_fewshot, uses_chat) not in self._selectors:
                selector = _DocumentSelector(self, self._pool_docs, self._build_settings(num_fewshot, uses_chat))
                selector.select_examples(self._iterated_docs)
                self._selectors[num_fewshot, uses_chat] = selector
            (examples,) = self._selectors[num_fewshot, uses_chat].select_examples([doc])
            self.sampler = _FixedSampler(examples)
        return super().fewshot_context(doc, num_fewshot, **options)

    def _build_settings(self, shots: int, uses_chat: bool) -> dict[str, Any]:
        """Return the user's settings with a task in the harness's format, in which the orders are searched."""
        task = {
            "format": f"{{input}}{self.fewshot_cfg.target_delimiter}{{output}}",
            "separator": self.fewshot_cfg.fewshot_delimiter,
            "chat": uses_chat,
        }
        description = self.config.description or ""
        if "{{" not in description:  # a template differs between documents
            task["instruction"] = description.strip()
        return (self.config.metadata or {}).get("shotcaller", {}) | {"task": task, "shots": shots}


class _DocumentSelector:
    """Selects from `pool_docs` for the documents of `task`, with the `settings` of `Selector`.

    Queries and examples are both rendered by the task's own `doc_to_text`, so that a document is a copy of itself.
    The `doc_to_text` of `fewshot_config` cannot render a query, because it may include the answer.
    """

    def __init__(self, task: ConfigurableTask, pool_docs: list[Document], settings: dict[str, Any]) -> None:
        self._task = task
        self._pool_docs = pool_docs
        self._shots = settings["shots"]
        if len(pool_docs) < self._shots:
            raise ShotcallerError(
                f"{task.task_name} has {len(pool_docs)} few-shot documents, too few for num_fewshot={self._shots}."
            )
        # If all documents have the same text, or one text for each choice, only their choices distinguish them.
        self._uses_choices = False
        has_constant_text = len(set(map(self._render_pool_input, pool_docs))) == 1
        self._uses_choices = bool(task.config.doc_to_choice) and (bool(task.multiple_input) or has_constant_text)
        self._pool_inputs = [self._render_pool_input(doc) for doc in pool_docs]
        self._pool_indices_by_key = _index_key_columns(pool_docs) if _scores_fewshot_split(task) else {}
        records = map(self._build_record, pool_docs, self._pool_inputs, strict=True)
        self._record_selector = RecordSelector(records, **settings)
        self._distinct_pool_inputs = set(self._pool_inputs)
        self._indices_by_query: dict[str, list[int]] = {}

    def select_examples(self, docs: Sequence[Document]) -> list[list[Document]]:
        """Return the examples of each of `docs`, in prompt order. Each distinct query is selected for only once."""
        queries = [self._render_query(doc) for doc in docs]
        new_queries = [query for query in dict.fromkeys(queries) if query not in self._indices_by_query]
        new_results = self._record_selector.select_indices(new_queries) if new_queries else []
        for query, indices in zip(new_queries, new_results, strict=True):
            if len(indices) < self._shots:
                raise ShotcallerError(
                    f"{self._task.task_name} has {len(indices)} usable few-shot documents that are not copies of "
                    f"{query!r:.80}, too few for num_fewshot={self._shots}."
                )
            self._indices_by_query[query] = indices
        return [[self._pool_docs[index] for index in self._indices_by_query[query]] for query in queries]

    def _render_query(self, doc: Document) -> str:
        """Return the text of `doc`, or that of its version in the pool if `process_docs` made the two differ."""
        text = self._render_input(doc)
        if text in self._distinct_pool_inputs:
            return text
        keys = (item for item in doc.items() if isinstance(item[1], str | int))
        votes = Counter(self._pool_indices_by_key[key] for key in keys if key in self._pool_indices_by_key)
        return self._pool_inputs[votes.most_common(1)[0][0]] if votes else text

    def _render_input(self, doc: Document, doc_to_text: Any = None, doc_to_choice: Any = None) -> str:
        if self._uses_choices:
            text = "\n".join(self._task.doc_to_choice(doc, doc_to_choice))
        else:
            text = str(self._task.doc_to_text(doc, doc_to_text))
        return text if text.strip() else BLANK_PLACEHOLDER

    def _render_pool_input(self, doc: Document) -> str:
        try:
            return self._render_input(doc)
        except KeyError, UndefinedError:  # the examples have other columns than the scored documents
            return self._render_input(doc, self._task.fewshot_cfg.doc_to_text, self._task.fewshot_cfg.doc_to_choice)

    def _build_record(self, doc: Document, input_text: str) -> dict[str, str]:
        """Return `input_text` with the answer that the harness shows for the example `doc`."""
        task = self._task
        fewshot_config = task.fewshot_cfg
        text = task.doc_to_text(doc, fewshot_config.doc_to_text)
        choices = task.doc_to_choice(doc, fewshot_config.doc_to_choice) if fewshot_config.doc_to_choice else None
        if task.multiple_input:
            assert choices
            text = choices[text]
            choices = None
        _, *answers = task.build_qa_turn(
            q=text,
            c=choices,
            a=task.doc_to_target(doc, fewshot_config.doc_to_target),
            gen_prefix=task.resolve_field(doc, fewshot_config.gen_prefix),
        )
        # An example without a target has its answer in its text.
        answer = answers[0].content if answers else text.removeprefix(input_text).strip()
        return {"input": input_text, "output": answer if answer.strip() else BLANK_PLACEHOLDER}


def _scores_fewshot_split(task: ConfigurableTask) -> bool:
    """Return whether the examples of `task` come from the split that it scores."""
    config = task.config
    fewshot_split = task.fewshot_cfg.split
    if fewshot_split is None and task.fewshot_cfg.samples is None:
        fewshot_split = config.training_split or config.validation_split or config.test_split
    return bool(fewshot_split == (config.test_split or config.validation_split))


def _index_key_columns(docs: list[Document]) -> dict[tuple[str, str | int], int]:
    """Map each column name and value to its index in `docs`, for the columns whose values are all distinct."""
    indices: dict[tuple[str, str | int], int] = {}
    for column in docs[0]:
        values = [doc[column] for doc in docs if isinstance(doc.get(column), str | int)]
        if len(set(values)) == len(docs):
            indices.update(((column, value), index) for index, value in enumerate(values))
    return indices
