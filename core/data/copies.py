"""The definition of a copy: a pool example that shows the input of a query, and so reveals its answer.

Inputs are compared by a hash of their normalized text. A false match costs a query one candidate, while a missed copy
inflates its score, so the normalization keeps only the differences that can change the meaning of a text.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterator

COPY_VERSION = 2  # stored with a run; increase it whenever other texts match
COPY_VERSION_KEY = "the definition of a copy"  # among the stored inputs, except in the runs of version 1
HASH_BYTES = 8

INVISIBLE_CHARACTERS = re.compile("[\u00ad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
# NFKC would turn superscripts and subscripts into plain digits, and so equate 2² with 22.
NON_SCRIPT_RUN = re.compile("[^\u00b2\u00b3\u00b9\u2070-\u209f]+")
ASCII_BY_VARIANTS = {
    "'": "\u00b4\u02bc\u2018\u2019\u201a\u201b",
    '"': "\u00ab\u00bb\u201c\u201d\u201e\u201f",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
    # In Chinese and Japanese, no space follows these marks.
    ". ": "\u0964\u06d4\u3002\uff61",
    ", ": "\u060c\u3001\uff0c\uff64",
    "? ": "\u061f\uff1f",
    "! ": "\uff01",
    "": "\u00a1\u00bf",
}
TYPOGRAPHY_TABLE = {ord(variant): text for text, variants in ASCII_BY_VARIANTS.items() for variant in variants}
# The leading character class lets `re` skip all other characters quickly.
IGNORED_PUNCTUATION = re.compile(
    r"""
    [-'.,?!]
    (?: (?<=[.,?!]) (?<!\d!) (?=[.,?!"']{0,15}+(?!\S))  # at the end of a word, except a factorial
      | (?<=[^\W\d]') (?=[^\W\d])                       # the apostrophe of isn't, but not that of f'(x)
      | (?<=[^\W\d]{2}-) (?=[^\W\d]{2})                 # the hyphen of top-up, but not that of x-y or 2-2
    )
    """,
    re.VERBOSE,
)
DIGIT_BEFORE_GAP = re.compile(r"(\d)\s+(?=\d)")
WORD_CHARACTER = re.compile(r"\w")

# `chats.extract_input` puts each turn of a longer chat after its role.
USER_PREFIX = "user: "
CHAT_PREFIXES = (USER_PREFIX, "assistant: ")
TURN_BOUNDARY = re.compile(f"\n(?={'|'.join(CHAT_PREFIXES)})")


def normalize_input(text: str) -> str:
    """Return `text` without case, typography, invisible characters, sentence punctuation and whitespace.

    Whitespace between two digits is kept as a marker. A text that has only symbols keeps its punctuation.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", INVISIBLE_CHARACTERS.sub("", text)).translate(TYPOGRAPHY_TABLE)
        text = NON_SCRIPT_RUN.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    text = text.casefold()
    if not WORD_CHARACTER.search(text):
        return " ".join(text.split())
    text = DIGIT_BEFORE_GAP.sub("\\1\0", IGNORED_PUNCTUATION.sub("", text))
    return "".join(text.split())


def hash_input(text: str) -> bytes:
    """Return the hash that the input `text` shares with its copies."""
    return hashlib.blake2b(_encode_input(text), digest_size=HASH_BYTES).digest()


def hash_chat_inputs(text: str) -> Iterator[bytes]:
    """If the input `text` is a chat, yield the `hash_input` of each query that it answers.

    Those are each turn of the user, alone and with all the turns before it.
    """
    if not text.startswith(CHAT_PREFIXES):
        return
    history_hash = hashlib.blake2b(digest_size=HASH_BYTES)
    for turn_index, turn in enumerate(TURN_BOUNDARY.split(text)):
        history_hash.update(normalize_input(turn).encode() if turn_index else _encode_input(turn))
        if turn.startswith(USER_PREFIX):
            yield hash_input(turn)
            yield history_hash.digest()


def _encode_input(text: str) -> bytes:
    # A chat of one turn has no role before it, and must match the first turn of a longer chat.
    return normalize_input(text).removeprefix(USER_PREFIX.strip()).encode(errors="replace")
