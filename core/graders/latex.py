"""Rewrites a formula in Unicode or plain text as the LaTeX that math-verify parses."""

import re

from shotcaller.graders.numerals import SCALES, normalize_characters

SYMBOLS = {"°": r"^\circ ", "π": r"\pi ", "∞": r"\infty ", "\u222a": r"\cup ", "≤": r"\le ", "≥": r"\ge ", "±": r"\pm "}
SYMBOLS |= {"\u00d7": r"\times ", "·": r"\cdot ", "\u2013": "-", "**": "^"}
SCALE_WORD = re.compile(r"\s*(?:\\text\{\s*)?(thousand|million|billion|trillion)\b(?:[^{}]*\})?")
REWRITES = [
    (r"√\s*(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
    (r"\^(-?\d+)", r"^{\1}"),
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|ln|log)(?![A-Za-z])", r"\\\1 "),
    (r"(?<=\d) +(\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?<=\d)\{,\}(?!\d{3})", "."),
    (r"\A\\text\w*\{\s*\([A-Z]\)\s*\}(?:\\? )*(?=\S)", ""),  # an option's letter before its value
    # A unit. math-verify's own list of units would also remove variables such as m, h and t.
    (r"(?<=[^\s(,])(?:\s|\\[,; ])*\\(?:text|mbox|mathrm)\s*\{[^{}]*\}(?:\^\{?\d\}?)?\s*\Z", ""),
    (r"(?<=[\d}]) +(?:[a-z]{3,}|[ck]m|kg|ft|in)(?: [a-z]+)*(?:\^\{\d\})?\Z", ""),
]


def convert_to_latex(formula: str) -> str:
    """Return `formula` as LaTeX, without its unit."""
    formula = normalize_characters(formula)
    for symbol, command in SYMBOLS.items():
        formula = formula.replace(symbol, command)
    formula = SCALE_WORD.sub(lambda match: rf"\cdot 10^{{{SCALES[match[1]]}}}", formula)
    for pattern, replacement in REWRITES:
        formula = re.sub(pattern, replacement, formula)
    return formula
