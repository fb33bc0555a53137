"""The `choice` grader, which compares sets of option letters."""

import re

from shotcaller.graders.answer_format import AMBIGUOUS, AnswerFormat, get_only_answer
from shotcaller.graders.markup import strip_markup
from shotcaller.graders.statements import MAX_CLAUSE_LENGTH, StatementType

PREFIX = (
    r"(?i:(?:(?:most )?likely|probably|therefore|clearly|both|options?|choices?|letters?|选项|"
    r"la|not \(?[A-Z]\)?,? but)[ ,:]*)*"
)
MARKED_LETTER = r"[(\[]+ ?(?P<marked>[A-Za-z]) ?[)\]]+"
# A bare letter can also be a word or a variable. "A", "I" and those after "J" count only if no noun or verb follows.
BARE_LETTER = (
    r"(?P<bare>[B-HJ]|[A-Z](?! +(?!because|since|as\b|or\b|and\b|[A-Z][a-z])\w)|[a-z](?=\)|\.(?: |$)|$))"
    r"(?![A-Za-z0-9_'^(]|[.-]\w| ?[=+<>])"
)
LEADING_LETTER = re.compile(rf"{PREFIX}(?:{MARKED_LETTER}|{BARE_LETTER})")
LETTER_SET = re.compile(rf"{PREFIX}(?P<letters>[(\[]*[A-Za-z][)\]]*(?:(?:,? and |, ?| ?& ?| )[(\[]?[A-Z][)\]]?)*)")
LETTER_RUN = re.compile(r"[(\[]?([A-Z]{2,})[)\]]?")
ADDITIONAL_LETTER = re.compile(
    r"(?:[.)]?(?: (?![Bb]oth|because|since|[A-Z]\))[\w-]+){1,4}?(?= and \(?[A-Z][.)]))?"  # the previous option's text
    r"(?:,? and |, ?| ?& ?)(?:\(?([A-Z])\)(?! is)|([A-Z])(?=[,.]| and| because|$))"
)
ALTERNATIVE_LETTER = re.compile(r"\)?,? ?\(?(?:/|或者?|or\b) ?(?:\w+ )??\(?[A-Z]\b|.*? or (?:\w+ )?\([A-Z]\)")
OPTION_LINE = re.compile(
    r"(?i:option )?(?:\([A-Za-z]\)(?! (?:cannot|\w+n't|does not))|[a-z]\) |[A-Z](?:[.):] | - |,? because))"
    r"(?!.*\b(?:is (?:wrong|incorrect)|which is option))"
)
MENTION = re.compile(
    r"(?<!\w)\(([A-Z])\)|\b(?i:option|choice) \(?([A-Z])\b"
    r"|\b(?i:go with|choose|pick|select|it's|it is|one is|so|therefore) ([A-Z])$"
    r"|\b([A-Z]) is (?:correct|right|the (?:\w+ )?(?:answer|option|choice))"
)
NEGATION = re.compile(r"\b(?:not|neither|nor|never|cannot|out|eliminate|exclude|except)\b|n't\b", re.IGNORECASE)
REJECTION = re.compile(r"\)?(?: [\w-]+){0,4}? (?:not|wrong|incorrect|false|\w+n't|cannot)\b")
# A model may repeat the instruction 'end with "The answer is (X)", where X is...'.
REPEATED_INSTRUCTION = re.compile(r"\(X\)\W* where X\b")


class ChoiceFormat(AnswerFormat):
    """One option letter, or several in alphabetical order."""

    cue_nouns = "(?:correct|right|best) (?:option|choice)"
    accepts_alternatives = False

    def parse_line(self, line: str) -> str | None:
        """Parse `line` as a list of letters, such as "A and C", or as a run of letters, such as "AC"."""
        text = strip_markup(line).replace("$", "")
        if letter_set := LETTER_SET.fullmatch(text):
            return _join_letters(re.findall(r"\b[A-Za-z]\b", letter_set["letters"]))
        letter_run = LETTER_RUN.fullmatch(text)
        if not letter_run:
            return None
        letters = list(letter_run[1])
        # An acronym, such as DNA, is unlikely to be sorted or to use only the first ten letters.
        is_acronym = max(letters) > "J" and letters != sorted(letters)
        if is_acronym or len(set(letters)) < len(letters):
            return None
        return _join_letters(letters)

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Parse the letters that are all of `text`, or that open it."""
        if REPEATED_INSTRUCTION.match(text):
            return None
        return self.parse_line(text) or _parse_leading_letters(text)

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Return the letter that opens `reply`, or else the only option that it names and does not reject."""
        lines = [strip_markup(line[:MAX_CLAUSE_LENGTH]) for line in reply.splitlines() if line.strip()]
        if is_truncated:
            lines = lines[:1]
        option_lines = [line for line in lines if OPTION_LINE.match(line) or self.parse_line(line)]
        if option_lines:
            return _parse_option_lines(option_lines, lines)
        if is_truncated:
            return None
        return get_only_answer(letter for line in lines for letter in _find_mentions(line))

    def extract_gold(self, gold: str) -> str | None:
        """Return the letters that `gold` lists, or else the answer that it states."""
        text = re.sub(r"[\s,;'\"\[\]()]", "", gold)
        if re.fullmatch("[A-Z]+|[a-z]", text) and len(set(text)) == len(text):
            return _join_letters(list(text))
        return self.extract_answer(gold)


def _parse_option_lines(option_lines: list[str], lines: list[str]) -> str | None:
    """Parse the first of `option_lines` if it is the only one, or if it opens `lines` and does not start a list."""
    letters = [_parse_leading_letters(line) for line in option_lines[:2]]
    if len(option_lines) == 1:
        return letters[0]
    opens_reply = option_lines[0] == lines[0]
    starts_list = letters == ["A", "B"] or option_lines[1] == lines[1]
    return letters[0] if opens_reply and not starts_list else None


def _parse_leading_letters(text: str) -> str | None:
    """Parse the letters that open `text`, which may continue with an option's text or an explanation."""
    text = strip_markup(text).replace("$", "")
    match = LEADING_LETTER.match(text)
    if not match:
        return None
    if ALTERNATIVE_LETTER.match(text, match.end()):
        return AMBIGUOUS
    letters = [match["marked"] or match["bare"]]
    end = match.end()
    while additional := ADDITIONAL_LETTER.match(text, end):
        letters.append(additional[1] or additional[2])
        end = additional.end()
    return _join_letters(letters)


def _find_mentions(line: str) -> list[str]:
    """Return the option letters that `line` names without negating or rejecting them."""
    letters = []
    for clause in re.split(r"[.,;] | but ", line):
        for mention in MENTION.finditer(clause):
            if not NEGATION.search(clause, 0, mention.start()) and not REJECTION.match(clause, mention.end()):
                letters.append(next(group for group in mention.groups() if group))
    return letters


def _join_letters(letters: list[str]) -> str:
    return "".join(sorted({letter.upper() for letter in letters}))
