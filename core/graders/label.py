"""The `label` grader, which compares short class names."""

import copy
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Self

from shotcaller.graders.answer_format import AMBIGUOUS, AnswerFormat, get_only_answer
from shotcaller.graders.markup import normalize_typography, strip_markup
from shotcaller.graders.statements import CLAUSE_END, MAX_CLAUSE_LENGTH, StatementType, find_statements, is_remark

MAX_UNKNOWN_LABEL_WORDS = 4
MAX_LEADING_LABEL_LENGTH = 200
CACHE_SIZE = 2048
EXPLANATION_START = re.compile(
    r" [-\u2013] | ?\u2014| ?\(|[,.:;!] |\s(?:because|since|as|rather than|instead of|it is)\b"
)
REASON = re.compile(r",? (?:because|since|rather than|instead of)\b|, as\b")
ALTERNATIVE = re.compile(r"\sor\s|(?<=\w)/(?=\w)|\s/\s", re.IGNORECASE)
# What may precede a label in a sentence: a field name, or the start of a predicate that is not negated or conditional.
LABEL_PREFIX = re.compile(
    r"[^\W\d][\w ]{0,30}: "
    r"|(?:(?!\b(?:not|never|neither|nothing|if|whether)\b|n't)[^,;])*\b(?:is|was|are|be|as|about|under|an?) |[^不]*是",
    re.IGNORECASE,
)
HEDGE = re.compile(r"(?:(?:most |very )?(?:likely|probably|clearly|definitely)|an?|the)\s+", re.IGNORECASE)
# The Turkish dotted and dotless i fold to i.
FOLDED_CHARACTERS = str.maketrans({0x130: "i", 0x131: "i"})
# What may surround a known label: a list number, brackets, emoji, or a noun for what was classified.
SURROUNDING = re.compile(
    r"\A(?:1[.)] |\[)|(?: (?:sentiment|review|tone|class|category|intent)|\]| ?[\U0001f300-\U0001faff]+)\Z"
)


class LabelFormat(AnswerFormat):
    """A label without markup or case, and with underscores as spaces. Labels that differ only in case keep it."""

    cue_nouns = "label|category|class|classification|intent|sentiment|topic|type|language|output"

    def __init__(self) -> None:
        self._spellings: dict[str, frozenset[str]] = {}  # of the known labels, by their case-folded form

    def with_labels(self, labels: Iterable[str]) -> Self:
        """Return a format that also knows the gold answers `labels`, which is this one if none of them is new."""
        spellings = {_extract_gold_spelling(label) for label in labels}
        new_spellings = [spelling for spelling in spellings if spelling not in self._get_spellings(spelling)]
        if not new_spellings:
            return self
        extended = copy.copy(self)
        extended._spellings = self._spellings.copy()
        for spelling in new_spellings:
            extended._spellings[_fold_case(spelling)] = extended._get_spellings(spelling) | {spelling}
        return extended

    def parse_line(self, line: str) -> str | None:
        """Parse `line` as a known label. A question counts only if the label itself ends in a question mark."""
        spelling = _normalize_spelling(line)
        if line.rstrip().endswith("?") and spelling not in self._get_spellings(spelling):
            return None
        for candidate in (spelling, SURROUNDING.sub("", spelling)):
            if self._get_spellings(candidate):
                return self._canonicalize_label(candidate)
        return None

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Parse the known label that opens `text` or follows a hedge such as "probably", or else an unknown label."""
        clause = strip_markup(text)
        hedge = HEDGE.match(clause)
        text_after_hedge = clause[hedge.end() :] if hedge else ""
        for candidate in (text, text_after_hedge):
            label = self._parse_leading_label(candidate)
            if label is not None:
                return label
        head = EXPLANATION_START.split(clause, maxsplit=1)[0]
        return None if is_remark(head) else self._parse_unknown_label(head)

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Return the only known label that opens a line or ends a sentence of `reply`, or else a short first line."""
        lines = [line[:MAX_CLAUSE_LENGTH] for line in reply.splitlines() if strip_markup(line)]
        if not lines:
            return None
        if is_truncated:
            return self._parse_leading_label(lines[0])
        label = get_only_answer(self._find_leading_labels(lines))
        return self._parse_unknown_label(lines[0]) if label is None else label

    def extract_gold(self, gold: str) -> str | None:
        """Return the label that the reference text `gold` gives, whether or not it is known."""
        return self._canonicalize_label(_extract_gold_spelling(gold)) or None

    def _find_leading_labels(self, lines: list[str]) -> Iterator[str | None]:
        """Yield the label that opens each of `lines`, or else those that follow a `LABEL_PREFIX` in it."""
        for line in lines:
            label = self._parse_leading_label(line)
            if label is not None:
                yield label
                continue
            for sentence in CLAUSE_END.split(strip_markup(line)):
                head = REASON.split(sentence.strip(), maxsplit=1)[0]
                if prefix := LABEL_PREFIX.match(head):
                    yield self._parse_leading_label(head[prefix.end() :])

    def _parse_leading_label(self, text: str) -> str | None:
        """Parse a known label that is all of `text`, or that an explanation follows."""
        if label := self.parse_line(text):
            return label
        text = strip_markup(text)
        separators = list(EXPLANATION_START.finditer(text, 0, MAX_LEADING_LABEL_LENGTH))
        for separator in reversed(separators):  # the longest label first, since a label may contain a separator
            if label := self.parse_line(text[: separator.start()]):
                following = EXPLANATION_START.split(text[separator.end() :], maxsplit=1)[0]
                is_list = self.parse_line(following) not in (None, label) or following.startswith(("or ", "and "))
                return AMBIGUOUS if is_list else label
        return None

    def _parse_unknown_label(self, text: str) -> str | None:
        """Parse `text` as a label that is not known, if it is short enough to be one."""
        if not 0 < len(text.split()) <= MAX_UNKNOWN_LABEL_WORDS:
            return None
        if ALTERNATIVE.search(text):
            return AMBIGUOUS
        return self._canonicalize_label(_normalize_spelling(text))

    def _get_spellings(self, spelling: str) -> frozenset[str]:
        return self._spellings.get(_fold_case(spelling), frozenset())

    def _canonicalize_label(self, spelling: str) -> str:
        is_case_significant = len(self._get_spellings(spelling)) > 1
        return spelling if is_case_significant else _fold_case(spelling)


@lru_cache(maxsize=CACHE_SIZE)
def _extract_gold_spelling(gold: str) -> str:
    """Return the last label that `gold` states if it is a worked answer, or else its first line."""
    gold = normalize_typography(gold).strip()
    cue_nouns = LabelFormat.cue_nouns if "\n" in gold else ""
    for statement in reversed(find_statements(gold, cue_nouns)):
        if statement.text:
            return _normalize_spelling(statement.text)
    return _normalize_spelling(gold.partition("\n")[0])


@lru_cache(maxsize=CACHE_SIZE)
def _normalize_spelling(label: str) -> str:
    """Return `label` without markup or underscores. One that is nothing else, such as `*`, is unchanged."""
    words = strip_markup(label).replace("_", " ").split()
    return " ".join(words) or label.strip()


def _fold_case(spelling: str) -> str:
    """Return `spelling` without case, hyphens between words or a closing question mark."""
    folded = spelling.translate(FOLDED_CHARACTERS).casefold()
    folded = unicodedata.normalize("NFKC", folded).replace("i\u0307", "i")
    return re.sub(r"(?<=[^\W\d])-(?=[^\W\d])|(?<=\w)\?\Z", " ", folded).rstrip()
