"""Finds the numbers in a text, and parses each one whole or not at all."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from shotcaller.graders.markup import TEXT_COMMAND

LOCALES = ("en", "en_IN", "de")  # the first whose grouping fits is used, so 1,250 is 1250 and 1.250 is 1.25
MAX_DIGITS = 1000
SCALES = {"hundred": 2, "thousand": 3, "k": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
SCALES |= {"mn": 6, "bn": 9, "m": 6, "b": 9}
SCALES |= {"千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8}
CURRENCY = r"[$¢-¥\u20a0-\u20bf]|(?:Rs\.?|USD|EUR|GBP|INR)\ ?"
SUPERSCRIPTS = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f'_])(?=\d{3}(?!\d))")
REPLACEMENTS = {"{,}": ",", ",\\!": ",", "\\$": "$", "\\%": "%", "\u066b": ".", "\u066c": ","}
REPLACEMENTS |= {"\\times": "\u00d7", "\\cdot": "\u00d7", "\\div": "\u00f7", "\\approx": "\u2248", "\u2013": "-"}
REPLACEMENTS |= dict.fromkeys(["\\(", "\\)", "\\[", "\\]", "\\left", "\\right"], "")
NUMERAL = re.compile(
    rf"""
    (?<![A-Za-z\d_^])(?<!\^[-{{])(?<!\^\{{-)(?<!_\{{)  # not a subscript or an exponent, as in CO2 or cm^2
    (?P<sign>(?<![\d)%}}])-|(?<![\d)]\ )(?i:minus|negative)\ )?
    (?P<currency>{CURRENCY})?(?P<inner_sign>(?<=[$¢-¥\u20a0-\u20bf])-)?
    (?:(?P<whole>\d+)\ (?=\d+/\d))?
    (?P<digits>\d{{1,3}}(?:\ \d{{3}}(?![\d/]))+(?:[.,]\d+)*+|\d++(?:[.,]\d+)*+|(?<!\.)\.\d++)
    (?:/(?P<denominator>\d++(?:[.,]\d+)*+))?
    (?:[eE](?P<exponent>[-+]?\d{{1,3}})\b|\ ?[x\u00d7*]\ ?10\^\{{?(?P<power>[-+]?\d{{1,3}})(?!\d)\}}?)?
    (?P<remainder>  # what makes it a time, a date, a power or a product
        (?:!?[:/']\d+|\^\S+|\ ?(?:\\pi|\\sqrt|[π√])|\ (?:squared|cubed|factorial|times\ the\ square)\b)*+
    )
    (?P<scale>
        (?:\ ?(?i:hundred|thousand|lakh|million|crore|billion|trillion|mn|bn)s?\b|\ ?[千万萬亿億]|[kK]\b)*+
        (?(currency)(?:[MB]\b)?)
    )
    (?P<percent>\ ?%|\ per\ ?cent\b)?
    """,
    re.VERBOSE,
)
RADICAL = re.compile(r"(?:\\sqrt|√|\\frac|\}) ?[{(]?\Z")


class Numeral(NamedTuple):
    """A number as it is written in a text."""

    start: int
    end: int
    value: Decimal | None  # None if it is not a plain number, such as 3:30, 1,2,3 or 2^5
    scale: int  # the power of ten that words such as "million" add
    is_percent: bool


def normalize_characters(text: str) -> str:
    """Return `text` with ASCII for the digits of other scripts, superscripts and fraction characters."""
    if not text.isascii():
        text = re.sub(r"(?![0-9])\d", lambda match: str(unicodedata.decimal(match[0])), text)
        text = SUPERSCRIPTS.sub(lambda match: "^" + unicodedata.normalize("NFKC", match[0]), text)
        text = VULGAR_FRACTION.sub(lambda match: " " + unicodedata.normalize("NFKC", match[0]), text)
    return text.replace("\u2212", "-").replace("\u2044", "/")


def normalize_numerals(text: str) -> str:
    """Return `text` with every number in the plain notation that `find_numerals` reads."""
    text = normalize_characters(text)
    text = re.sub(r"(?<=\d) and (?:a half|(\d/\d))\b", lambda match: " " + (match[1] or "1/2"), text)
    text = re.sub(r"(?<=\d)\}\\?%", "%}", text)  # moves a percent sign into the box before it
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text)
    for notation, replacement in REPLACEMENTS.items():
        text = text.replace(notation, replacement)
    text = GROUP_SEPARATOR.sub(" ", text)
    text = TEXT_COMMAND.sub(r" \1", text)
    text = LATEX_FRACTION.sub(_rewrite_fraction, text)
    text = re.sub(r"[^\S\n]+", " ", text)
    return re.sub(r"\^\{?\\circ\}?", "°", text)


def find_numerals(text: str) -> list[Numeral]:
    """Return the numbers in `text`, which `normalize_numerals` has rewritten."""
    numerals = []
    for match in NUMERAL.finditer(text):
        start = match.start()
        if text[start - 1 : start] in (".", ",") and text[start - 2 : start - 1].isdigit():
            continue  # the rest of a name, as in v1.5
        value = None if RADICAL.search(text, max(0, start - 8), start) else _parse_value(match)
        scale = sum(SCALES[word] for word in re.findall("|".join(SCALES), match["scale"].lower()))
        numerals.append(Numeral(start, match.end(), value, scale, bool(match["percent"])))
    return numerals


def format_decimal(value: Decimal) -> str:
    """Return `value` in positional notation, without trailing zeros."""
    if not value:
        return "0"
    digits = format(value, "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def shift_decimal(value: Decimal, exponent: int) -> Decimal:
    """Return `value` times ten to the power of `exponent`, without the rounding of `Decimal.scaleb`."""
    sign, digits, current_exponent = value.as_tuple()
    return Decimal((sign, digits, int(current_exponent) + exponent))


def _rewrite_fraction(match: re.Match[str]) -> str:
    is_mixed_number = match.string[match.start() - 1 : match.start()].isdigit()
    separator = " " if is_mixed_number else ""
    return f"{separator}{match[1] or match[2]}/{match[3] or match[4]}"


def _parse_value(match: re.Match[str]) -> Decimal | None:
    """Return the value of the `NUMERAL` match `match` before any scale word, or None if it is not a plain number."""
    if match["remainder"] or len(match[0]) > MAX_DIGITS:
        return None
    value = _parse_digits(match["digits"])
    if value is None:
        return None
    if match["denominator"]:
        denominator = _parse_digits(match["denominator"])
        if not denominator:
            return None
        value = (value + int(match["whole"] or 0) * denominator) / denominator
    value = shift_decimal(value, int(match["exponent"] or match["power"] or 0))
    return value.copy_negate() if match["sign"] or match["inner_sign"] else value


def _parse_digits(digits: str) -> Decimal | None:
    if " " in digits:  # spaces group the thousands, so a comma is a decimal mark
        digits = digits.replace(" ", "").replace(",", ".")
    if "," not in digits and digits.count(".") < 2:
        return Decimal(digits)
    from babel.numbers import parse_decimal

    for locale in LOCALES:
        with suppress(ValueError, ArithmeticError):
            return parse_decimal(digits, locale, strict=True)
    return None
