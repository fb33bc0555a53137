"""The extraction pipeline that every built-in grader shares. A subclass of `AnswerFormat` supplies the parsing."""

import re
from collections.abc import Iterable
from typing import Final, Self

from shotcaller.graders.markup import normalize_typography
from shotcaller.graders.statements import MAX_CLAUSE_LENGTH, Statement, StatementType, find_statements, strip_retracted

AMBIGUOUS: Final = ""  # a parser's result for text that gives conflicting answers; None means that it gives none
PARTIAL_NUMBER = re.compile(r"(?<=\s)\S*\d[.,]?\Z")


class AnswerFormat:
    """One type of answer. Each parser returns the answer in canonical form, `AMBIGUOUS` or None."""

    cue_nouns = ""  # a pattern of nouns that introduce this type of answer, besides "answer"
    # `Grader` documents these attributes, in its properties of the same names.
    accepts_alternatives = True
    extracts_answer = True
    has_multiline_answers = False
    extra_output_tokens = 0
    reports_close_matches = False

    def with_labels(self, labels: Iterable[str]) -> Self:
        """Return a format that also knows the gold answers `labels`."""
        return self

    def normalize_reply(self, reply: str) -> str:
        """Return `reply` in the form that the parsers read."""
        return normalize_typography(reply)

    def parse_whole_reply(self, reply: str) -> str | None:
        """Parse `reply` if it is nothing but an answer."""
        return None if "\n" in reply else self.parse_line(reply)

    def parse_line(self, line: str) -> str | None:
        """Parse `line` if it is nothing but an answer."""
        raise NotImplementedError

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Parse the span `text`, which the reply presents as its answer and which may end in an explanation."""
        raise NotImplementedError

    def select_lines(self, reply: str, is_truncated: bool) -> list[str]:
        """Return the lines of `reply` that count as its answer if they hold nothing else."""
        return reply.splitlines()

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Find the answer of `reply`, which has neither a statement nor a separate line for it."""
        return None

    def extract_answer(self, reply: str, *, is_truncated: bool = False) -> str | None:
        """Return the answer that `reply` gives, or None if it gives none or is ambiguous.

        `reply` holds no reasoning. `is_truncated` says that the output limit cut it off.
        """
        reply = self.normalize_reply(reply).strip()
        if answer := self.parse_whole_reply(reply):
            return answer
        if is_truncated:
            reply = PARTIAL_NUMBER.sub("", reply)
        reply = strip_retracted(reply)
        for statement in reversed(find_statements(reply, self.cue_nouns)):
            answer = self._dispatch_statement(statement)
            if answer is not None:
                return answer or None
        lines = [line for line in self.select_lines(reply, is_truncated) if 0 < len(line) <= MAX_CLAUSE_LENGTH]
        line_answer = get_only_answer(self.parse_line(line) for line in lines)
        return line_answer or self.find_implicit_answer(reply, is_truncated) or None

    def extract_gold(self, gold: str) -> str | None:
        """Return the answer that the reference text `gold` gives."""
        return self.extract_answer(gold)

    def is_equal(self, answer: str, gold: str) -> bool:
        """Return whether the extracted `answer` equals the extracted `gold`."""
        return answer == gold

    def is_close(self, answer: str, gold: str) -> bool:
        """Return whether `answer` matches `gold` by a relaxed rule. Only used if `reports_close_matches` is true."""
        return self.is_equal(answer, gold)

    def _dispatch_statement(self, statement: Statement) -> str | None:
        if statement.text is None:
            return AMBIGUOUS
        if statement.type is StatementType.LINE:
            return self.parse_line(statement.text)
        return self.parse_statement(statement.text, statement.type)


def get_only_answer(answers: Iterable[str | None]) -> str | None:
    """Return the one distinct value of `answers`, None if there is none, or `AMBIGUOUS` if there are several."""
    distinct_answers = set(answers) - {None}
    if len(distinct_answers) > 1:
        return AMBIGUOUS
    return next(iter(distinct_answers), None)
