"""The interface of a grader, and the result of grading one output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from shotcaller.graders.answer_format import AnswerFormat
from shotcaller.graders.finish_reasons import REFUSED
from shotcaller.graders.reasoning import strip_reasoning

if TYPE_CHECKING:
    from shotcaller.data.example import Example

GRADING_VERSION = 2  # stored outputs that another version graded are graded again
DEFAULT_GRADER_TIMEOUT = 60.0  # seconds
NO_GOLD_ERROR = "the query has no gold answer to grade against"


@dataclass(frozen=True, kw_only=True)
class Grade:
    """The result of grading one output."""

    answer: str | None  # extracted from the output, in canonical form
    gold: str | None  # in canonical form; a JSON list if several answers are correct
    score: float = 0.0  # from 0 to 1
    is_close: bool | None = None  # None if the grader has no relaxed comparison
    error: str | None = None

    @property
    def is_correct(self) -> bool:
        """Whether the output has the full score."""
        return self.score == 1

    def to_columns(self) -> dict[str, Any]:
        """Return the grade under the names of the stored result columns."""
        return {
            "answer": self.answer,
            "gold": self.gold,
            "correct": self.is_correct,
            "score": self.score,
            "relaxed": self.is_close,
            "error": self.error,
        }


@dataclass(frozen=True)
class Grader(ABC):
    """Grades the outputs of a model. `answer_format` defines how answers and gold answers are extracted."""

    name: str
    answer_format: AnswerFormat

    @abstractmethod
    def grade_output(
        self, output: str | None, query: Example, finish_reason: str | None = None, *, starts_in_reasoning: bool = False
    ) -> Grade:
        """Grade `output`, which a model generated for `query` and which ended for `finish_reason`.

        A missing output, a refusal and unfinished reasoning are wrong. `starts_in_reasoning` says that the prompt
        opened a reasoning block.
        """

    @abstractmethod
    def extract_golds(self, example: Example) -> list[str]:
        """Return every correct answer of `example`, in canonical form."""

    def can_grade(self, example: Example) -> bool:
        """Return whether `example` has what this grader compares an output with."""
        return bool(self.extract_golds(example))

    def with_labels(self, examples: Iterable[Example]) -> Self:
        """Return a grader that recognizes the gold answers of `examples` as labels. Only `label` reads them."""
        return self

    def with_timeout(self, timeout: float) -> Self:
        """Return a grader that allows a user's function `timeout` seconds for each output."""
        return self

    def load_function(self) -> None:
        """Execute the user's file, if there is one, so that an error in it is raised before any work starts."""
        return

    @property
    def fingerprint(self) -> str:
        """A string that identifies the grader in resume checks."""
        return self.name

    @property
    def is_custom(self) -> bool:
        """Whether the grader is a user's function, which receives the query's whole record."""
        return False

    @property
    def accepts_alternatives(self) -> bool:
        """Whether a gold answer that is a list gives several correct answers."""
        return self.answer_format.accepts_alternatives

    @property
    def extracts_answer(self) -> bool:
        """Whether the answer may occur anywhere in a longer reply."""
        return self.answer_format.extracts_answer

    @property
    def has_multiline_answers(self) -> bool:
        """Whether a model may write an answer over several lines even if the demonstrations have one."""
        return self.answer_format.has_multiline_answers

    @property
    def extra_output_tokens(self) -> int:
        """The tokens to add to the default output limit for the whitespace that a model may add to an answer."""
        return self.answer_format.extra_output_tokens

    @property
    def reports_close_matches(self) -> bool:
        """Whether each grade has `is_close`, the result of a relaxed comparison."""
        return self.answer_format.reports_close_matches


def extract_reply(output: str | None, finish_reason: str | None, *, starts_in_reasoning: bool) -> str | None:
    """Return `output` without its reasoning, or None if it is missing, refused or only unfinished reasoning."""
    if output is None or finish_reason == REFUSED:
        return None
    return strip_reasoning(output, starts_in_reasoning)


def get_reference_text(example: Example) -> str:
    """Return the text that holds the gold answer of `example`, without any reasoning."""
    text = example.output if example.gold is None else example.gold
    if not text:
        return ""
    return strip_reasoning(text) or text
