"""The grader that calls a user's scoring function."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from shotcaller.errors import format_option
from shotcaller.graders.base import DEFAULT_GRADER_TIMEOUT, Grade, Grader, extract_reply, get_reference_text
from shotcaller.graders.text import TextFormat
from shotcaller.graders.timeouts import GraderTimeoutError, InProcessScorer, SubprocessScorer
from shotcaller.plugins import Plugin

if TYPE_CHECKING:
    from shotcaller.data.example import Example

TEXT_FORMAT = TextFormat()


@dataclass(frozen=True)
class CustomGrader(Grader):
    """Scores an output with the function `score_answer(output, row)` that `plugin` names.

    The answer and the gold answer of each grade are extracted as plain text, and do not affect the score.
    """

    plugin: Plugin
    scorer: InProcessScorer | SubprocessScorer = field(compare=False, repr=False)
    timeout: float = DEFAULT_GRADER_TIMEOUT

    @classmethod
    def from_plugin(cls, plugin: Plugin) -> CustomGrader:
        """Create the grader for `plugin`, without executing its file."""
        scorer = InProcessScorer(plugin) if plugin.is_object else SubprocessScorer(plugin)
        return cls(plugin.label, TEXT_FORMAT, plugin, scorer)

    def with_timeout(self, timeout: float) -> Self:
        """Return a grader that allows the function `timeout` seconds for each output."""
        return replace(self, timeout=timeout)

    def load_function(self) -> None:
        """Load the function, and raise `ShotcallerError` if that fails or if it is not callable."""
        self.scorer.start()

    def grade_output(
        self, output: str | None, query: Example, finish_reason: str | None = None, *, starts_in_reasoning: bool = False
    ) -> Grade:
        """Call the function with `output` and the record of `query`. An exception or a timeout fails only this row."""
        gold = self._extract_gold(query)
        reply = extract_reply(output, finish_reason, starts_in_reasoning=starts_in_reasoning)
        if reply is None:
            return Grade(answer=None, gold=gold)
        answer = self.answer_format.extract_answer(reply)
        try:
            score, error = self.scorer.compute_score(reply, query, self.timeout)
        except GraderTimeoutError:
            message = f"the grader timed out after {self.timeout:g} s ({format_option('grader_timeout')})"
            return Grade(answer=answer, gold=gold, error=message)
        return Grade(answer=answer, gold=gold, score=score, error=error)

    def extract_golds(self, example: Example) -> list[str]:
        """Return the reference text of `example` as its only gold answer, if it has one."""
        gold = self._extract_gold(example)
        return [gold] if gold else []

    def can_grade(self, example: Example) -> bool:
        """Return true for any `example`, since the function may use other columns than a gold answer."""
        return True

    @property
    def fingerprint(self) -> str:
        """The content hash of the user's function."""
        return self.plugin.fingerprint

    @property
    def is_custom(self) -> bool:
        """True, since the grader is a user's function."""
        return True

    @property
    def accepts_alternatives(self) -> bool:
        """False, since the user's function decides what a list means."""
        return False

    def _extract_gold(self, example: Example) -> str | None:
        return self.answer_format.extract_gold(get_reference_text(example))
