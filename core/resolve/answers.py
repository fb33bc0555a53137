"""The defaults that follow from the pool's answers."""

import heapq
from collections import Counter

from shotcaller.data.example import Example
from shotcaller.data.pool import Pool
from shotcaller.engine.limits import MAX_LABELS
from shotcaller.prompts.builder import PromptBuilder

THINKING_TOKENS = 32_768  # as in GradS
CHAT_REPLY_TOKENS = 256  # for a chat model's explanation around an answer that a grader extracts
LONGEST_ANSWER_COUNT = 100
OUTLIER_FRACTION = 0.02  # of the rows; one row is also an outlier in a pool of at least MIN_ROWS_FOR_OUTLIER
MIN_ROWS_FOR_OUTLIER = 20
OUTLIER_LENGTH_RATIO = 4  # to the next longest answer
MIN_OUTLIER_BYTES = 64


class AnswerStatistics:
    """Statistics of the answers in `pool`, computed in bounded memory. Outliers do not affect the defaults."""

    def __init__(self, pool: Pool) -> None:
        self.list_count = 0  # of rows with several correct answers
        self._pool = pool
        self._multiline_count = 0
        # The longest answers with their row counts, by whether they have several lines.
        self._longest_answers: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
        self._extreme_answers: set[str] = set()  # the first and the last in sorted order, which share the least
        self._distinct_answers: dict[str, None] = {}  # in pool order; no more are added after MAX_LABELS
        self._examples_by_gold: dict[str, Example] = {}  # likewise
        for examples in pool.iter_chunks():
            self._add_examples(examples)

    @property
    def is_multiline(self) -> bool:
        """Whether more than a few outliers have several lines."""
        return self._multiline_count > self._max_outlier_count

    @property
    def classes(self) -> list[str]:
        """The distinct answers if they are a few labels, and an empty list if they are free text."""
        is_classification = len(self._distinct_answers) <= min(MAX_LABELS, len(self._pool) / 2)
        return list(self._distinct_answers) if is_classification else []

    @property
    def label_examples(self) -> list[Example]:
        """One example for each distinct gold answer, or an empty list if there are too many to be labels."""
        return list(self._examples_by_gold.values()) if len(self._examples_by_gold) <= MAX_LABELS else []

    def find_answer_prefix_ids(self, prompt_builder: PromptBuilder) -> list[int]:
        """Return the tokens with which every answer starts under `prompt_builder`."""
        prefix_ids = prompt_builder.find_answer_prefix_ids(self._extreme_answers)
        for examples in self._pool.iter_chunks():
            if not prefix_ids:
                break
            answers = self._extreme_answers | {example.answer for example in examples}
            prefix_ids = min(prefix_ids, prompt_builder.find_answer_prefix_ids(answers), key=len)
        return prefix_ids

    def get_max_new_tokens(self, prompt_builder: PromptBuilder, context: int | None, *, is_chat: bool) -> int:
        """Return the default output limit, at most half of `context`. `is_chat` says that the generator gets a chat."""
        task = prompt_builder.task
        if prompt_builder.uses_thinking:
            limit = THINKING_TOKENS
        elif task.max_new_tokens:
            limit = task.max_new_tokens
        else:
            answer_ids = prompt_builder.tokenizer.encode_texts(self._get_longest_typical_answers())
            limit = 2 * max(map(len, answer_ids)) + 8
            has_explanation = is_chat and (task.grader.extracts_answer or task.grader.is_custom)
            limit += CHAT_REPLY_TOKENS if has_explanation else task.grader.extra_output_tokens
        return min(limit, context // 2) if context else limit

    @property
    def _max_outlier_count(self) -> int:
        row_count = len(self._pool)
        return max(int(OUTLIER_FRACTION * row_count), 1 if row_count >= MIN_ROWS_FOR_OUTLIER else 0)

    def _add_examples(self, examples: list[Example]) -> None:
        counts = Counter(example.answer for example in examples)
        for answer, count in counts.items():
            is_multiline = "\n" in answer.strip()
            self._longest_answers[is_multiline][answer] += count
            if is_multiline:
                self._multiline_count += count
        for is_multiline, longest in self._longest_answers.items():
            self._longest_answers[is_multiline] = Counter({answer: longest[answer] for answer in _get_longest(longest)})
        answers = self._extreme_answers.union(counts)
        self._extreme_answers = {min(answers), max(answers)}
        self.list_count += sum(example.gold.startswith('["') for example in examples if example.gold)
        if len(self._distinct_answers) <= MAX_LABELS:
            self._distinct_answers |= dict.fromkeys(answer.strip() for answer in counts)
        if len(self._examples_by_gold) <= MAX_LABELS:
            self._examples_by_gold |= {example.gold or example.answer: example for example in examples}

    def _get_longest_typical_answers(self) -> list[str]:
        """Return the longest answers, without the few that have several lines or are far longer than the rest."""
        counts = self._longest_answers[False]
        if self.is_multiline:
            counts = counts + self._longest_answers[True]
        answers = _get_longest(counts)
        first_typical_index = 0
        row_count = 0
        for index, answer in enumerate(answers[:-1]):
            row_count += counts[answer]
            if row_count > self._max_outlier_count:
                break
            next_length = len(answers[index + 1].encode())
            if len(answer.encode()) > max(MIN_OUTLIER_BYTES, OUTLIER_LENGTH_RATIO * next_length):
                first_typical_index = index + 1
        return answers[first_typical_index:]


def _get_longest(answers: Counter[str]) -> list[str]:
    return heapq.nlargest(LONGEST_ANSWER_COUNT, answers, key=lambda answer: (len(answer.encode()), answer))
