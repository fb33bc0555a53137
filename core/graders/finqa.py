"""The `finqa` grader, which compares the figures of financial reports."""

import re
from decimal import Decimal

from shotcaller.graders.markup import strip_markup
from shotcaller.graders.number import NumberFormat
from shotcaller.graders.numerals import Numeral, format_decimal, shift_decimal
from shotcaller.graders.statements import StatementType

YES_OR_NO = re.compile(r"(yes|no)(?:[,.]|$)", re.IGNORECASE)
ACCOUNTING_NEGATIVE = re.compile(r"\$ ?\(([\d,.]+)\)")
YES_OR_NO_CONCLUSION = re.compile(r"\b(?:so|therefore),? (?=\**(?:yes|no)\**(?:[,.]|$))", re.IGNORECASE)
FINQA_DECIMALS = 5
CLOSE_TOLERANCE = 0.001  # relative


class FinqaFormat(NumberFormat):
    """Yes, no or a number. A percentage is divided by 100, and "million" is ignored as the report's own unit."""

    reports_close_matches = True

    def normalize_reply(self, reply: str) -> str:
        """Normalize `reply`, and rewrite accounting's `$(94)` as `-$94` and a closing "so yes" as a statement."""
        reply = ACCOUNTING_NEGATIVE.sub(r"-$\1", super().normalize_reply(reply))
        return YES_OR_NO_CONCLUSION.sub(". Final answer: ", reply)

    def parse_line(self, line: str) -> str | None:
        """Parse `line` as yes, no or a number."""
        return _parse_yes_or_no(line) or super().parse_line(line)

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Parse the statement `text` as yes, no or a number."""
        return _parse_yes_or_no(text) or super().parse_statement(text, statement_type)

    def format_numeral(self, numeral: Numeral) -> str | None:
        """Return the canonical form of `numeral`, with a percentage as a fraction and without any other scale."""
        return super().format_numeral(numeral._replace(scale=-2 if numeral.is_percent else 0))

    def is_equal(self, answer: str, gold: str) -> bool:
        """Compare `answer` and `gold` to five decimals, which is FinQA's own rule."""
        if answer.isalpha() or gold.isalpha():
            return answer == gold
        return round(float(answer), FINQA_DECIMALS) == round(float(gold), FINQA_DECIMALS)

    def is_close(self, answer: str, gold: str) -> bool:
        """Compare `answer` and `gold` by the rule of Program of Thoughts.

        The gold may be multiplied or divided by 100, and must match within 0.1% or to the smaller number of decimals.
        """
        if answer.isalpha() or gold.isalpha():
            return answer == gold
        actual = float(answer)
        for exponent in (0, 2, -2):
            scaled_gold = format_decimal(shift_decimal(Decimal(gold), exponent))
            expected = float(scaled_gold)
            if abs(actual - expected) <= CLOSE_TOLERANCE * abs(expected):
                return True
            decimal_count = min(len(text.partition(".")[2]) for text in (answer, scaled_gold))
            if round(actual, decimal_count) == round(expected, decimal_count) != 0:
                return True
        return False


def _parse_yes_or_no(text: str) -> str | None:
    match = YES_OR_NO.match(strip_markup(text))
    return match[1].lower() if match else None
