"""The `math` grader, which compares LaTeX expressions symbolically."""

import re

from shotcaller.graders.answer_format import AMBIGUOUS, AnswerFormat
from shotcaller.graders.markup import TEXT_COMMAND
from shotcaller.graders.number import NumberFormat
from shotcaller.graders.statements import CLAUSE_END, MAX_CLAUSE_LENGTH, StatementType, find_statements, is_remark
from shotcaller.graders.symbolic import is_equivalent

DELIMITED = re.compile(r"(?<!\\)\$++(.+?)(?<!\\)\$+|\\\((.+?)\\\)|\\\[(.+?)\\\]")
LIST_CONNECTOR = re.compile(r",? ?\b(?:and|or)\b ?|, ?")
WORD = re.compile(r"(?<![\\{A-Za-z])(?!sqrt|sin|cos|tan|log|exp|pi\b|ln\b)[A-Za-z]{2,}(?![A-Za-z}])")
EMPHASIS = re.compile(
    r"(?<![\w)])\*{1,2}+(?=\S)|(?<=\S)\*{1,2}+(?![\w(])"
    r"|(?<!\S)_{1,2}+(?=\S)|(?<=\S)_{1,2}+(?=[.\s]|\Z)|`|\"|</?(?:b|i|em|strong|code)>"
)
EXPLANATION = re.compile(r",? (?:because|since|when|where|which)\b|, as\b| \([a-z]+ [a-z]")
RESULT_START = re.compile(
    r"\b(?:is|are|equals)\b:? (?:(?:equal to|about|approximately|at) )?(?=\**(?:[-\d$\\(\[¼-¾π]|\w ?=))"
)
CONCLUSION_START = re.compile(r"\W*(?:therefore|thus|so|hence)\b,?", re.IGNORECASE)
CLOSING_PUNCTUATION = re.compile(r"([.,])(\$\$?|\\[)\]])(?=\s|\Z)")
MATHEMATICS = re.compile(r"[\d¼-¾π]|\$(?!\\(?:black)?square)[^$]+\$|\\[(\[]")
PLAIN_LIST = re.compile(r"(?:,? (?:and|or) )(?=[a-z] ?=)|,? and ")
UNIT = re.compile(r"(?<=[π√\d)]) [a-z]{2,}(?: [a-z]+){0,2}\Z")
VARIABLE_ASSIGNMENT = re.compile(r"(?:\A|, )\w(?:_\w)? ?=")
COUNT_WITH_NOUN = re.compile(r"-?\d[\d,./]* [a-z]")  # as in "2 divisors of $n$"
POWER_OPERATOR = re.compile(r"(?<=[\w)])\*\*(?=\d)")
NUMBER_FORMAT = NumberFormat()


class MathFormat(AnswerFormat):
    """A LaTeX expression. Several that form one answer, such as two roots, are joined by commas."""

    def normalize_reply(self, reply: str) -> str:
        """Normalize `reply`, and move each sentence's closing punctuation out of its last formula."""
        return CLOSING_PUNCTUATION.sub(r"\2\1", super().normalize_reply(reply))

    def parse_whole_reply(self, reply: str) -> str | None:
        """Parse `reply` if it is one word or one expression, which may be an equation."""
        text = _strip_emphasis(reply)
        if "\n" in text or find_statements(reply):
            return None
        return text if text.isalpha() else _parse_expression(text)

    def parse_line(self, line: str) -> str | None:
        """Parse `line` as an expression. An equation counts only if it assigns a value to a variable."""
        expression = _parse_expression(_strip_emphasis(line))
        if expression and "=" in VARIABLE_ASSIGNMENT.sub("", expression):
            return None
        return expression

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Return the content of a box verbatim, and parse any other `text` up to its explanation."""
        if statement_type is StatementType.BOX:
            return text
        text = EXPLANATION.split(_strip_emphasis(text), maxsplit=1)[0]
        if is_remark(text) or "\\boxed" in text or text.startswith("not "):
            return None
        formula = text if DELIMITED.search(text) else PLAIN_LIST.sub(", ", text)
        if statement_type is StatementType.HEADING:  # it counts only if it is not the first step of a calculation
            return self.parse_line(formula)
        if text.isalpha():  # a name or a direction, but not the "yes" of an aside
            return None if text.lower() in ("yes", "no") else text
        if re.search("[π√]", text):
            formula = UNIT.sub("", formula)
        if DELIMITED.match(formula) or not WORD.search(formula):
            return _parse_expression(formula, allows_suffix=True)
        return _parse_prose(text)

    def select_lines(self, reply: str, is_truncated: bool) -> list[str]:
        """Return the lines of `reply` that are not intermediate results."""
        return NUMBER_FORMAT.select_lines(reply, is_truncated)

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Return the result of the last sentence of `reply` that holds mathematics, as in "So the area is $12$"."""
        if is_truncated:
            return None
        sentences = CLAUSE_END.split(re.sub(r":\n+", ": ", reply))
        for sentence in reversed(sentences):
            if MATHEMATICS.search(sentence):
                result = _find_result_text(sentence[-MAX_CLAUSE_LENGTH:])
                return None if result is None else self.parse_statement(result.strip(), StatementType.CLAUSE)
        return None

    def extract_gold(self, gold: str) -> str | None:
        """Return the last box of the worked solution `gold`, or else its stated answer, or else its only line."""
        boxes = [statement for statement in find_statements(gold) if statement.type is StatementType.BOX]
        if boxes:
            return boxes[-1].text
        if answer := self.extract_answer(gold):
            return answer
        gold = gold.strip()
        return gold if gold and "\n" not in gold else None

    def is_equal(self, answer: str, gold: str) -> bool:
        """Return whether `answer` and `gold` are symbolically equivalent."""
        return is_equivalent(answer, gold)


def _find_result_text(sentence: str) -> str | None:
    """Return the part of `sentence` after its last copula or equals sign, or after an opening "therefore"."""
    if first_result := RESULT_START.search(sentence):
        if explanation := EXPLANATION.search(sentence, first_result.end()):
            sentence = sentence[: explanation.start()]
        return RESULT_START.split(sentence)[-1]
    if "=" in sentence:
        return re.sub(r"\$|\\[)\]]", "", sentence.rpartition("=")[2])
    if conclusion := CONCLUSION_START.match(sentence):
        return sentence[conclusion.end() :]
    return None


def _parse_prose(text: str) -> str | None:
    """Parse the clause `text`, which mixes words with numbers or delimited formulas."""
    formulas = list(DELIMITED.finditer(text))
    if not formulas:
        return NUMBER_FORMAT.parse_statement(NUMBER_FORMAT.normalize_reply(text), StatementType.CLAUSE)
    if COUNT_WITH_NOUN.match(text):
        return NUMBER_FORMAT.parse_line(text.partition(" ")[0])
    return _parse_expression(text[formulas[-1].start() :], allows_suffix=True)


def _strip_emphasis(text: str) -> str:
    """Remove Markdown and a closing period from `text`, but keep a `**` that is a power."""
    text = EMPHASIS.sub("", POWER_OPERATOR.sub("^", text))
    return text.strip().lstrip("#>: ").removesuffix(".").strip()


def _parse_expression(text: str, *, allows_suffix: bool = False) -> str | None:
    """Parse a formula without prose, or a list of delimited formulas. With `allows_suffix`, prose may follow those."""
    if not DELIMITED.match(text):
        is_formula = re.search(r"\w", text) and not WORD.search(TEXT_COMMAND.sub("", text))
        return text if is_formula else None
    expressions = []
    end = 0
    while match := DELIMITED.match(text, end):
        expression = next(group for group in match.groups() if group)
        expressions.append(expression.strip().removesuffix("."))
        end = match.end()
        connector_start = end + 1 if text.startswith(" ", end) else end
        if connector := LIST_CONNECTOR.match(text, connector_start):
            end = connector.end()
    if end < len(text) and not allows_suffix:
        return None
    return ", ".join(expressions).strip() or AMBIGUOUS
