"""Finds the spans that a reply presents as its answer: boxes, answer tags, code fences and what follows a cue."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

MAX_CLAUSE_LENGTH = 2000
MAX_CUE_COUNT = 100  # from the end of a reply, which bounds the time for a reply that repeats itself
CONDITION_LOOKBEHIND = 200  # characters before a statement
CUE_LOOKBEHIND = 30  # characters before a cue
ANSWER_NOUNS = "answer|respuesta|réponse|antwort|risposta|resposta|antwoord|odpowiedź|cevap|jawaban|ответ|उत्तर"
COPULAS = r"is|was|(?:would|should|will|must|might) be|es|est|ist|lautet|è|é"
UNSPACED_CUE = r"(?:答案|答え|正解|정답|答)(?:应该|应当|應該|应)?(?:[是为為は은]|选|\s*\**:)|[故应]选|(?:标签|类别):"
# What makes a cue hypothetical, or makes it refer to an answer that was already given.
NON_ASSERTION = re.compile(
    r"\b(?:(?:if|whether|suppose|assum(?:e|ing)|check(?:ing)?|verify(?:ing)?|confirm)(?: that)?(?: the| my| our| this)?"
    r"(?: final)?|incorrect|wrong|intuitive|naive|tempting|previous|original)\s+\Z",
    re.IGNORECASE,
)
CONDITION = re.compile(r"\b(?:if|unless|otherwise)\b[^.!?\n]*\n*\Z", re.IGNORECASE)
RETRACTION = re.compile(
    r"\b(?:wait[,.!]* (?:no|I forgot|I missed)|no[,.!]* wait|(?<!if )I made (?:a mistake|an error)|correction:)(?!\w)",
    re.IGNORECASE,
)
FOLLOWING_BULLETS = re.compile(r"(?:[-*•] [^\n]{1,200}(?:\n *|\Z)){2,26}")
REMARK = re.compile(
    r"(?:(?:also|indeed|very|quite|100%) )?(?:correct|right|incorrect|wrong|valid|accurate|reasonable|clear|obvious"
    r"|helpful|useful|based|derived|obtained|calculated|found|given|rounded|supported|consistent|as follows)\b",
    re.IGNORECASE,
)
# A full stop ends a clause, except in an abbreviation before a number or after a single letter, as in "U.S. news".
CLAUSE_END = re.compile(r"\n|(?<!\b[A-Za-z])(?<!\bRs)(?<!\bapprox)[.?](?=[*_\"'`$]*(?:\s|\Z))|;\s|</answer>")
CLAUSE_PREFIX = re.compile(r"(?:[\s:]|\*+(?=[\s:])|```\w*\n)*+")
BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\boxed +(?P<bare>[^\s${]+)|\\.|[{}]", re.DOTALL)
# What may stand between two boxes that hold parts of one answer, as in `$x=\boxed{2}$ or $x=\boxed{-6}$`.
SPACING = r"(?:[\s$*}]|\\[()\[\],; ]|\\q?quad|\\text\{)*+"
BOX_CONNECTOR = re.compile(rf"{SPACING}(?:,?{SPACING}(?:and|or)\b|,|-(?= )(?<=\n-)){SPACING}(?:[^=\n$]{{1,10}}=)?\s*")
BRACE_DEPTH_CHANGES = {"{": 1, "}": -1}
FIRST_LIST_ITEM = re.compile(r"1[.)] +\S")
JSON_VALUE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|[^,}\n]+')
ANSWER_TAG = re.compile(r"<((?:final_)?answer|label)>(.{0,4000}?)</\1>", re.DOTALL | re.IGNORECASE)
FENCE = re.compile(r"```(?:\w*\n|json)?(.*?)```", re.DOTALL)
HASH_MARK = re.compile(r"(?<!#)####(?!#)([^\n]*)")


class StatementType(Enum):
    """How a reply marks a span as its answer."""

    BOX = auto()  # the content of \boxed{...}
    CLAUSE = auto()  # the text after a cue such as "the answer is", or inside an answer tag
    HEADING = auto()  # the text after an "Answer:" that precedes all calculation, and may only repeat the format
    LINE = auto()  # the content of a code fence, or the text after ####; it must be nothing but an answer


class Statement(NamedTuple):
    """A span that a reply presents as its answer."""

    position: int
    type: StatementType
    text: str | None  # None for a box that is never closed


def find_statements(reply: str, cue_nouns: str = "") -> list[Statement]:
    """Return the statements in `reply` by position, but with conditional ones first, so that any other overrides them.

    `cue_nouns` is a pattern of nouns that act like "answer".
    """
    statements = [*_find_boxes(reply), *_find_clauses(reply, cue_nouns)]
    for match in ANSWER_TAG.finditer(reply):
        statements.append(Statement(match.start(), StatementType.CLAUSE, match[2].strip()))
    for pattern in (FENCE, HASH_MARK):
        for match in pattern.finditer(reply):
            statements.append(Statement(match.start(), StatementType.LINE, match[1].strip()))
    return sorted(statements, key=lambda statement: (not _is_conditional(reply, statement), statement.position))


def strip_retracted(reply: str) -> str:
    """Return what follows the last retraction in `reply`, such as "Wait, no"."""
    return RETRACTION.split(reply)[-1]


def is_remark(clause: str) -> bool:
    """Return whether `clause` comments on an answer, as in "the answer is correct because...", and states none."""
    return REMARK.match(clause) is not None


def _is_conditional(reply: str, statement: Statement) -> bool:
    start = max(0, statement.position - CONDITION_LOOKBEHIND)
    if statement.type is StatementType.BOX or reply[start : statement.position].lower().endswith("final "):
        return False
    return CONDITION.search(reply, start, statement.position) is not None


@cache
def _compile_cue(cue_nouns: str) -> re.Pattern[str]:
    nouns = f"{ANSWER_NOUNS}|{cue_nouns}" if cue_nouns else ANSWER_NOUNS
    qualifier = rf"(?: +(?!(?:{COPULAS})\b)[\w']+){{0,5}}?(?: *\([^()\n]{{0,60}}\))?[*_\"]*"
    sentence = rf"(?<![^\W_])(?:{nouns}){qualifier}(?: +(?:{COPULAS})\b| *(?P<colon>:))|\banswers are\b"
    heading = r"^[#* ]*+(?:(?:final|correct|the) )*answer[* ]*$"
    return re.compile(f"{sentence}|{heading}|{UNSPACED_CUE}", re.IGNORECASE | re.MULTILINE)


def _find_clauses(reply: str, cue_nouns: str) -> Iterator[Statement]:
    first_digit = re.search(r"\d", reply)
    first_digit_index = first_digit.start() if first_digit else len(reply)
    cues = list(_compile_cue(cue_nouns).finditer(reply))
    for cue in cues[-MAX_CUE_COUNT:]:
        if statement := _read_clause(reply, cue, first_digit_index):
            yield statement


def _read_clause(reply: str, cue: re.Match[str], first_digit_index: int) -> Statement | None:
    """Return the statement that `cue` introduces in `reply`, or None if the cue does not assert an answer."""
    preceding_text = reply[max(0, cue.start() - CUE_LOOKBEHIND) : cue.start()]
    if NON_ASSERTION.search(preceding_text):
        return None
    prefix = CLAUSE_PREFIX.match(reply, cue.end())
    assert prefix  # the pattern matches the empty string
    start = prefix.end()

    is_json_key = preceding_text.endswith('"') and cue["colon"]
    if is_json_key and (json_value := JSON_VALUE.match(reply, start)):
        return Statement(cue.start(), StatementType.CLAUSE, json_value[0].strip('" '))
    if bullets := FOLLOWING_BULLETS.match(reply, start):
        clause = " and ".join(line.strip()[2:] for line in bullets[0].strip().splitlines())
    else:
        clause = CLAUSE_END.split(reply[start : start + MAX_CLAUSE_LENGTH], maxsplit=1)[0]

    is_final = "final" in preceding_text[-8:].lower()
    is_heading = cue["colon"] and cue.start() < first_digit_index and not is_final
    is_list_item = FIRST_LIST_ITEM.match(reply, start) and "\n" in prefix[0]
    is_first_step = is_heading and len(clause.split()) > 2 and "=" in reply[start + len(clause) :]
    if is_list_item or is_first_step:
        return None
    return Statement(cue.start(), StatementType.HEADING if is_heading else StatementType.CLAUSE, clause.strip())


def _find_boxes(reply: str) -> list[Statement]:
    """Return the non-empty outermost boxes. Boxes that a connector joins become one comma-separated statement."""
    boxes: list[Statement] = []
    previous_end = 0
    for start, end, content in _iter_box_spans(reply):
        if content == "":
            continue
        if content and boxes and BOX_CONNECTOR.fullmatch(reply, previous_end, start):
            previous_content = boxes.pop().text
            if content != previous_content:
                content = f"{previous_content}, {content}"
        boxes.append(Statement(start, StatementType.BOX, content))
        previous_end = end
    return boxes


def _iter_box_spans(reply: str) -> Iterator[tuple[int, int, str | None]]:
    """Yield the start, the end and the content of each outermost box. The content of an unclosed box is None."""
    opening = None
    depth = 0
    for token in BOX_OR_BRACE.finditer(reply):
        if opening:
            depth += 1 if token["box"] else BRACE_DEPTH_CHANGES.get(token[0], 0)
            if depth == 0:
                yield opening.start(), token.end(), reply[opening.end() : token.start()].strip()
                opening = None
        elif token["box"]:
            opening = token
            depth = 1
        elif token["bare"]:
            yield token.start(), token.end(), token["bare"]
    if opening:
        yield opening.start(), len(reply), None
