"""The grader behind every built-in name, which compares the answers that an `AnswerFormat` extracts."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from shotcaller.graders.answer_format import AnswerFormat
from shotcaller.graders.base import NO_GOLD_ERROR, Grade, Grader, extract_reply, get_reference_text
from shotcaller.graders.finish_reasons import TRUNCATED

if TYPE_CHECKING:
    from shotcaller.data.example import Example


@dataclass(frozen=True)
class BuiltinGrader(Grader):
    """Gives the full score to an output whose answer equals one of the query's gold answers, and zero to any other."""

    def grade_output(
        self, output: str | None, query: Example, finish_reason: str | None = None, *, starts_in_reasoning: bool = False
    ) -> Grade:
        """Extract the answer from `output`, and compare it with each gold answer of `query`."""
        answer_format, golds = self._parse_golds(query)
        reply = extract_reply(output, finish_reason, starts_in_reasoning=starts_in_reasoning)
        answer = None
        if reply:
            answer = answer_format.extract_answer(reply, is_truncated=finish_reason == TRUNCATED)
        is_correct = answer is not None and any(answer_format.is_equal(answer, gold) for gold in golds)
        is_close = None
        if answer_format.reports_close_matches:
            is_close = answer is not None and any(answer_format.is_close(answer, gold) for gold in golds)
        return Grade(
            answer=answer,
            gold=_format_golds(golds),
            score=float(is_correct),
            is_close=is_close,
            error=None if golds else NO_GOLD_ERROR,
        )

    def extract_golds(self, example: Example) -> list[str]:
        """Return the distinct correct answers of `example`, in canonical form."""
        _, golds = self._parse_golds(example)
        return golds

    def with_labels(self, examples: Iterable[Example]) -> Self:
        """Return a grader whose answer format also knows the gold answers of `examples`."""
        labels = (text for example in examples for text in self._get_reference_texts(example))
        return replace(self, answer_format=self.answer_format.with_labels(labels))

    def _parse_golds(self, example: Example) -> tuple[AnswerFormat, list[str]]:
        """Return an answer format that knows the labels of `example`, and the example's distinct gold answers."""
        reference_texts = self._get_reference_texts(example)
        answer_format = self.answer_format.with_labels(reference_texts)
        golds = [answer_format.extract_gold(text) for text in reference_texts]
        return answer_format, list(dict.fromkeys(gold for gold in golds if gold))

    def _get_reference_texts(self, example: Example) -> list[str]:
        """Return the reference texts of `example`. A list of strings gives one for each item."""
        from shotcaller.data.cells import parse_string_list  # imports NumPy, which `--help` must not wait for

        text = get_reference_text(example)
        alternatives = parse_string_list(text) if self.accepts_alternatives else None
        if not alternatives:
            return [text]
        # Under `text`, the demonstrations show a string that spells a list verbatim, so that string is correct too.
        if example.gold is None and not self.extracts_answer:
            return [*alternatives, text]
        return alternatives


def _format_golds(golds: list[str]) -> str | None:
    """Return the value of the column `gold`: the only one of `golds`, or a JSON list of several."""
    if len(golds) > 1:
        return json.dumps(golds, ensure_ascii=False)
    return golds[0] if golds else None
