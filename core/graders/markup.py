"""Removes the typography, Markdown and LaTeX around an answer."""

import re
import unicodedata

FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
PUNCTUATION = {0x3000: " ", 0x3001: ", ", 0x3002: ". ", 0xFF0C: ", ", 0xFF01: "! ", 0xFF1F: "? ", 0xFF1B: "; "}
QUOTES = dict.fromkeys([0x201C, 0x201D, 0x201E, 0xAB, 0xBB, 0x300C, 0x300D], '"') | {0x2018: "'", 0x2019: "'"}
INVISIBLE = dict.fromkeys([0x200B, 0x2060, 0xFEFF])
TO_ASCII = str.maketrans(FULL_WIDTH | PUNCTUATION | QUOTES | INVISIBLE | {0x3010: "[", 0x3011: "]", 0x2212: "-"})
FULL_WIDTH_THOUSANDS = re.compile(r"(?<=\d)\uff0c(?=\d{3}(?!\d))")
DISPLAY_MATH = re.compile(r"(?<!\\)\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$", re.DOTALL)
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|tt|rm)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
DECORATION = re.compile(
    r"[\u2705\u2713\u2714\ufe0f]|\\[()\[\]]|\*+|`+|(?<!\w)_+|(?<!_)_++(?!\w)|</?(?:b|i|u|em|strong|code)>|\""
)
LINE_MARKER = re.compile(r"\A\s*(?:#+|>+|[-•](?=\s))")


def normalize_typography(text: str) -> str:
    """Return `text` in NFC, with ASCII for full-width characters and quotes, and each display formula on one line."""
    text = "\n".join(text.splitlines())
    text = text.replace("<|begin_of_box|>", "\\boxed{").replace("<|end_of_box|>", "}")  # GLM's box
    if not text.isascii():
        text = FULL_WIDTH_THOUSANDS.sub(",", text)
        text = unicodedata.normalize("NFC", text).translate(TO_ASCII)
    return DISPLAY_MATH.sub(lambda match: match[0].replace("\n", " "), text)


def strip_markup(text: str) -> str:
    """Return the line `text` without emphasis, quotes, math delimiters, a list marker or closing punctuation."""
    text = LINE_MARKER.sub("", text)
    text = TEXT_COMMAND.sub(r" \1", text).replace("\\_", "_")
    text = DECORATION.sub("", text)
    text = " ".join(text.split()).lstrip(": ").rstrip(".! ")
    while len(text) > 2 and text[0] == text[-1] and text[0] in "'$":
        text = text[1:-1].strip().rstrip(".")
    return text
