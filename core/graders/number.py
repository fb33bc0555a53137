"""The `number` grader, which compares the final number of a worked answer."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

from shotcaller.graders.answer_format import AMBIGUOUS, AnswerFormat, get_only_answer
from shotcaller.graders.markup import strip_markup
from shotcaller.graders.numerals import Numeral, find_numerals, format_decimal, normalize_numerals, shift_decimal
from shotcaller.graders.statements import CLAUSE_END, MAX_CLAUSE_LENGTH, StatementType, is_remark

UNIT = r"(?:[ /]?(?:[^\W\d]|°)[\w°$^]*+){0,3}?"
# What stands between two numbers, by the relation that it gives them.
OPERATOR = re.compile(rf"{UNIT}[ )$]*(?:[-+/x\u00d7\u00f7]|plus|minus|times|(?:divided|multiplied) by)[ ($]*")
RESULT = re.compile(r"[=\u2248]|\b(?:equals?|equal to|which (?:is|gives|makes)|or|i\.e|is|gives)\b")
ALTERNATIVE = re.compile(rf"(?P<unit>{UNIT})(?:[ ,(]*\b(?:or|to|and)\b(?: maybe| perhaps| possibly)?|,| ?或者?)[ $]*")
EXPLANATION = re.compile(
    r"\b(?:because|since|rounded to|correct to)\b|, as\b| ?\[\d+\]|"
    r" \((?![^()]*\) ?[-+*/=\u00d7\u00f7])| - (?=[^\W\d])|\u2014"
)
NEGATION = re.compile(
    r"(?:n't|\b(?:not|never|neither|nor|instead of|short of|(?:rather|(?:is|be) (?:more|less|greater|fewer)) than))"
    r"(?: (?:be|equal|to|a|give|it))* ?[$*]*\Z|\A(?:[<>]|(?:more|less|greater|fewer) than) ?\Z"
)
# A number in a phrase such as "in 3 days" qualifies the result before it.
ADJUNCT = re.compile(r"\b(?:in|for|after|over|per|from|during|within|when|with|at)\b[^,=]*\Z")
PREPOSITION = re.compile(r"\b(?:in|for|after|during|over|within)(?: the)? \Z")
COPULA = re.compile(r"(?:\b(?:is|are|was|were|be|total of)|=) (?:about |approximately )?\Z")
YEAR = re.compile(r"(?<=\b(?:in|to) )(?:19|20)\d\d\b|(?<=\bfrom )(?:19|20)\d\d\b")
NO_CONCLUSION = re.compile(
    r"\b(?:cannot|can't|unable to|impossible to|not possible to) (?:be )?(?:determine|answer|calculate|solve)"
    r"|(?:\bnot|n't) (?:have (?:access|enough)|enough information|give|provide)",
    re.IGNORECASE,
)
VERIFICATION = re.compile(
    r"^[ *#]*(?:check|verification|note)\b|\b(?:let's|let me|to|we can) (?:verify|check)\b", re.I | re.M
)
BARE_PREFIX = re.compile(r"(?i:about|approximately|approx\.?|around|exactly|[a-z] ?=|[=~\u2248])? ?[($]*")
BARE_SUFFIX = re.compile(rf"[)$]*{UNIT}")
EMPHASIS = re.compile(r"(?<![\d*])\*\*([^*\n]+)\*\*")
LIST_NUMBER = re.compile(r"^[ *#]*(?:(?i:step) \d+[.:)]?|\d{1,2}[.)](?=[ *]+[^\W\d]))", re.MULTILINE)
FURTHER_CALCULATION = re.compile(r"=|\b(?:so|therefore|thus|total)\b", re.IGNORECASE)
CONCLUSION = re.compile(r"\b(?:so|therefore|thus)\b", re.IGNORECASE)
EQUALS_SIGN = re.compile(f"{UNIT} ?[=\u2248] ?\\$?")
MULTIPLYING_ASTERISK = re.compile(r"(?<=[\w)%]) ?\* ?(?=[($]*\.?\d)")
CLOSING_MARK = re.compile(r"(?<=\n)A:(?=[^\n]*\Z)")  # GSM8K's
MAX_OPENING_ANSWER_WORDS = 2  # a longer first line, such as "3 eggs are eaten", is a step of the calculation
FLOAT_TOLERANCE = 1e-14
# These limits, in characters, keep the time linear in the length of a reply.
NEGATION_LOOKBEHIND = 40
COPULA_LOOKBEHIND = 30
ALTERNATIVE_LOOKAHEAD = 80
RESULT_LOOKAHEAD = 100


class Term(NamedTuple):
    """One number, or an arithmetic expression, which has no value."""

    start: int
    end: int
    value: str | None
    is_expression: bool


class NumberFormat(AnswerFormat):
    """A decimal in positional notation: `$1,000.00` is `1000`, and `1/2` is `0.5`."""

    def normalize_reply(self, reply: str) -> str:
        """Normalize `reply` and its numerals, and rewrite a closing "A:" as a statement."""
        reply = normalize_numerals(super().normalize_reply(reply)).strip()
        return CLOSING_MARK.sub("Final answer:", reply)

    def parse_line(self, line: str) -> str | None:
        """Parse `line` if it is one number, with at most a hedge or a variable before it and a unit after it."""
        text = _strip_emphasis(line)
        terms = self._find_terms(text)
        if len(terms) != 1:
            return None
        (term,) = terms
        is_bare = BARE_PREFIX.fullmatch(text, 0, term.start) and BARE_SUFFIX.fullmatch(text, term.end)
        return term.value if is_bare else None

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Parse the number that opens `text`, or the result of the calculation that opens it."""
        if text.startswith((">", "<")):
            return AMBIGUOUS
        clause = _strip_emphasis(text)
        if is_remark(clause):
            return None
        clause = _strip_explanation(clause)
        terms = self._find_terms(clause)
        if not terms:
            return None
        if statement_type is StatementType.HEADING:  # it counts only if it is not the first step of a calculation
            return self.parse_line(clause) if len(terms) == 1 else None
        if not BARE_PREFIX.fullmatch(clause, 0, terms[0].start):  # a sentence, as in "that she makes $18"
            return self._parse_sentence(text)
        value = _get_value(clause, terms, _find_result_index(clause, terms))
        if value is None and statement_type is StatementType.BOX:
            return AMBIGUOUS
        return value

    def select_lines(self, reply: str, is_truncated: bool) -> list[str]:
        """Return the lines of `reply` that are not intermediate results: no calculation precedes or follows them."""
        lines = reply.splitlines()
        if lines and not lines[0].lstrip("*# ").startswith("1."):  # which opens a list
            sentences = CLAUSE_END.split(lines[0], maxsplit=1)
            if self.parse_line(sentences[0]):
                lines = sentences + lines[1:]
        if is_truncated:
            return [line for line in lines[:1] if _is_short_line(line)]
        first_number_index = next((index for index, line in enumerate(lines) if re.search(r"\d", line)), 0)
        calculation_indices = [index for index, line in enumerate(lines) if FURTHER_CALCULATION.search(line)]
        last_calculation_index = max(calculation_indices, default=0)
        return [
            line
            for index, line in enumerate(lines)
            if index >= last_calculation_index or (index == first_number_index and _is_short_line(line))
        ]

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Return the number with which `reply` concludes. A truncated reply has no conclusion."""
        if is_truncated:
            return None
        reply = _strip_verification(reply)
        for sentence in reversed(CLAUSE_END.split(LIST_NUMBER.sub("", reply))):
            sentence = sentence[-MAX_CLAUSE_LENGTH:]
            if find_numerals(sentence) and not is_remark(sentence.partition("answer is ")[2]):
                if NO_CONCLUSION.search(sentence):
                    return None
                return self._parse_sentence(sentence, self._find_last_result(reply))
        return None

    def format_numeral(self, numeral: Numeral) -> str | None:
        """Return the canonical form of `numeral`, or None if it is not a plain number."""
        if numeral.value is None:
            return None
        return format_decimal(shift_decimal(numeral.value, numeral.scale))

    def is_equal(self, answer: str, gold: str) -> bool:
        """Compare `answer` and `gold` exactly, except that fractions may differ by a float's rounding error."""
        are_fractions = "." in answer and "." in gold
        return answer == gold or (are_fractions and math.isclose(float(answer), float(gold), rel_tol=FLOAT_TOLERANCE))

    def _find_last_result(self, reply: str) -> str | None:
        """Return the number after the last equals sign of `reply`."""
        _, equals_sign, right_side = reply.rpartition("=")
        if not equals_sign:
            return None
        terms = self._find_terms(right_side[:RESULT_LOOKAHEAD].partition("\n")[0])
        return terms[0].value if terms else None

    def _parse_sentence(self, sentence: str, last_result: str | None = None) -> str | None:
        """Parse the number that is bold or repeats `last_result`, or else the last that qualifies no other."""
        text = _strip_explanation(_strip_emphasis(sentence))
        terms = self._find_terms(text)
        indices = [index for index, term in enumerate(terms) if not is_negated(text, term.start)]
        values = [_get_value(text, terms, index) for index in indices]
        bold_value = get_only_answer(self.parse_line(bold_text) for bold_text in EMPHASIS.findall(sentence))
        if bold_value and bold_value in values and "=" not in sentence.rpartition("**")[2]:
            return bold_value
        if last_result and last_result in values and not COPULA.search(text, 0, terms[-1].start):
            return last_result
        while len(indices) > 1 and _is_adjunct(text, terms[indices[0] : indices[-1] + 1]):
            indices.pop()
            values.pop()
        return values[-1] if values else None

    def _find_terms(self, text: str) -> list[Term]:
        """Return the numbers in `text`, with those that operators join merged into one expression."""
        terms: list[Term] = []
        for numeral in find_numerals(text):
            if terms and _is_joined_by_operator(text, terms[-1], numeral):
                terms[-1] = Term(terms[-1].start, numeral.end, None, is_expression=True)
            else:
                terms.append(Term(numeral.start, numeral.end, self.format_numeral(numeral), is_expression=False))
        return terms


def is_negated(text: str, start: int) -> bool:
    """Return whether the words before `text[start]` deny the value that begins there."""
    return NEGATION.search(text, max(0, start - NEGATION_LOOKBEHIND), start) is not None


def _is_short_line(line: str) -> bool:
    return len(line.split()) <= MAX_OPENING_ANSWER_WORDS


def _is_joined_by_operator(text: str, term: Term, numeral: Numeral) -> bool:
    gap = text[term.end : numeral.start]
    is_subtraction = gap == " " and text[numeral.start] == "-"  # as in "5 -3", where the numeral includes the operator
    return is_subtraction or OPERATOR.fullmatch(gap) is not None


def _find_result_index(text: str, terms: list[Term]) -> int:
    """Return the index in `terms` of the result of the chain of equalities that opens `text`."""
    result_index = 0
    for term, next_term in pairwise(terms):
        gap = text[term.end : next_term.start]
        is_equality = RESULT.search(gap) if term.is_expression else EQUALS_SIGN.fullmatch(gap)
        if not is_equality:
            break
        # In "18 = 9 * 2", the expression only explains the result before it.
        if term.is_expression or not next_term.is_expression:
            result_index += 1
    return result_index


def _is_adjunct(text: str, terms: list[Term]) -> bool:
    """Return whether the last of `terms` only qualifies an earlier one, as in "is $94 in 3 days"."""
    start = terms[-1].start
    if YEAR.match(text, start):
        return True
    if PREPOSITION.search(text, 0, start) and text[start].isdigit():
        return True
    if COPULA.search(text, 0, start):
        return False
    results = [term for term in terms[:-1] if COPULA.search(text, max(0, term.start - COPULA_LOOKBEHIND), term.start)]
    return bool(results) and ADJUNCT.search(text, results[-1].end, start) is not None


def _get_value(text: str, terms: list[Term], index: int) -> str | None:
    """Return the value of `terms[index]`, or `AMBIGUOUS` if `text` offers a different number beside it."""
    for first, second in pairwise(terms[max(0, index - 1) : index + 2]):
        if first.is_expression or second.is_expression or first.value == second.value:
            continue
        if alternative := ALTERNATIVE.fullmatch(text, first.end, min(second.start, first.end + ALTERNATIVE_LOOKAHEAD)):
            # With different units they are two quantities, as in "2 hours or 120 minutes".
            unit = alternative["unit"].strip()
            has_same_unit = text[second.end :].strip().startswith(unit) or second.end == len(text)
            if has_same_unit or "and" in alternative[0].split():
                return AMBIGUOUS
    return terms[index].value


def _strip_emphasis(text: str) -> str:
    """Apply `strip_markup` to `text`, but keep an asterisk that multiplies."""
    return strip_markup(MULTIPLYING_ASTERISK.sub(" \u00d7 ", text))


def _strip_verification(reply: str) -> str:
    """Remove a check or a note that follows a number in `reply`, unless it draws a new conclusion."""
    verification = VERIFICATION.search(reply)
    if not verification:
        return reply
    solution = reply[: verification.start()]
    if find_numerals(solution) and not CONCLUSION.search(reply[verification.end() :]):
        return solution
    return reply


def _strip_explanation(text: str) -> str:
    """Remove a reason or a parenthesis that follows a number in `text`."""
    for explanation in EXPLANATION.finditer(text):
        preceding_text = text[: explanation.start()]
        following_text = text[explanation.end() :]
        is_continued = explanation[0] == " (" and re.search(r"\d|=", following_text.rpartition(")")[2])
        if re.search(r"\d", preceding_text) and not is_continued and not following_text.startswith("or "):
            return preceding_text.rstrip(" ,")
    return text
