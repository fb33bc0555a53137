"""The `rating` grader, which compares whole numbers of stars from 1 to 5."""

import re

from shotcaller.graders.answer_format import AMBIGUOUS, get_only_answer
from shotcaller.graders.number import LIST_NUMBER, NumberFormat, is_negated
from shotcaller.graders.numerals import find_numerals

RATINGS = {"1", "2", "3", "4", "5"}
NUMBER_WORDS = {"one": "1", "two": "2", "three": "3", "four": "4", "five": "5"}
NUMBER_WORD = re.compile(rf"\b(?:{'|'.join(NUMBER_WORDS)})\b(?=[ -]stars?\b| out of)|(?<=out of )five", re.IGNORECASE)
OUT_OF_FIVE = re.compile(
    r"(?<=\d)(\**)(?: stars?)? ?(?:/ ?|out of |of |von |sur |de )5(?:\.0)?(?!\.?\d)(?: stars)?", re.IGNORECASE
)
SCALE = re.compile(
    r"(?<![\d.])(?:[01](?: stars?)?(?: \([\w ]+\))? ?(?:-|to) ?5(?: stars?)?"
    r"|between 1 and 5|5-(?:point|star) scale|out of 5(?: stars)?"
    r"|(?:where|with|and) [15](?: stars?)? (?:is|being|means))(?!\.?\d)",
    re.IGNORECASE,
)
OTHER_SCALE = re.compile(r"(?:\d\** ?/ ?|out of |\b[01] ?(?:-|to) ?)(?:10|100)\b")
STARS = re.compile(
    r"(?<![\d.])(?:\d(?:\.\d+)? ?(?:-|to|or|and| ) ?)?\d+(?:[./]\d+)?(?=\**[ -]?stars?\b)", re.IGNORECASE
)
COUNTED = re.compile(r" (?!because|since|as\b|for\b|or\b|to\b|and\b)[a-z]")  # a number of something else
STAR_SYMBOLS = re.compile("[★⭐]+")
OVERALL_LINE = re.compile(r"\boverall(?: rating| score)?\**:[^\n]*\d[^\n]*", re.IGNORECASE)
RATING_PHRASE = re.compile(
    r"\b(?:rating of|(?<!not )(?<!n't )(?:give|rate) (?:it|this)(?: an?)?(?= \**\d))", re.IGNORECASE
)


class RatingFormat(NumberFormat):
    """A number of stars. The bounds of the scale are not ratings, and a rating on another scale is ambiguous."""

    cue_nouns = "rating|score|overall"

    def extract_answer(self, reply: str, *, is_truncated: bool = False) -> str | None:
        """Return the number that `reply` gives, if it is a whole number on the scale from 1 to 5."""
        answer = super().extract_answer(reply, is_truncated=is_truncated)
        return answer if answer in RATINGS and not OTHER_SCALE.search(reply) else None

    def normalize_reply(self, reply: str) -> str:
        """Rewrite each rating in `reply` in digits and without its scale. An "Overall:" line overrides the rest."""
        reply = super().normalize_reply(reply)
        reply = NUMBER_WORD.sub(lambda match: NUMBER_WORDS[match[0].lower()], reply)
        reply = OUT_OF_FIVE.sub(r"\1 stars", reply)
        reply = SCALE.sub("", reply)
        reply = reply.replace("\ufe0f", "")  # the variation selector after an emoji
        reply = STAR_SYMBOLS.sub(lambda match: f" {len(match[0])} stars", reply).replace("☆", "")
        if overall_line := OVERALL_LINE.search(reply):
            return overall_line[0]
        return RATING_PHRASE.sub("rating is", reply)

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Return the only number of stars in `reply`, or else the only number that counts nothing."""
        if is_truncated:
            return None
        star_counts = [match[0] for match in STARS.finditer(reply) if not is_negated(reply, match.start())]
        if star_counts:
            return get_only_answer(self.parse_line(text) or AMBIGUOUS for text in star_counts)
        if reply.startswith("1"):
            reply = LIST_NUMBER.sub("", reply)
        return get_only_answer(
            self.format_numeral(numeral)
            for numeral in find_numerals(reply)
            if not is_negated(reply, numeral.start) and not COUNTED.match(reply, numeral.end)
        )
