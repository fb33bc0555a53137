"""Separates a reasoning model's answer from its reasoning."""

import re

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
TAG_NAMES = "think|thinking|thought|reasoning|seed:think"
# Each model family's opening and closing delimiter, as regular expressions.
DELIMITERS = [
    (rf"<(?:{TAG_NAMES})>", rf"</(?:{TAG_NAMES})>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"◁think▷", r"◁/think▷"),  # Kimi
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>(?:\s*<\|begin_of_solution\|>)?"),  # OpenThinker
    (r"<\|channel>", r"<channel\|>"),  # Gemma 4
    # gpt-oss. A server that strips special tokens leaves `assistantfinal`.
    (
        r"(?:<\|start\|>assistant)?<\|channel\|>(?!final)",
        r"(?:<\|start\|>assistant)?<\|channel\|>final.{0,40}?<\|message\|>|assistantfinal",
    ),
]
OPENING = re.compile("|".join(opening for opening, _ in DELIMITERS))
CLOSING = re.compile("|".join(closing for _, closing in DELIMITERS))
# Inside a sentence or a quotation, a delimiter is text.
LATER_OPENING = re.compile(rf"(?<![\w,] )(?<![\"'`])(?:{OPENING.pattern})")
QUOTATION_END = ('"}', '",', "`")
WHITESPACE = re.compile(r"\s*")
END_OF_MESSAGE = re.compile(r"<(?:\|return\||\|end\||\|end_of_solution\||turn\|)>\s*\Z")


def is_reasoning_open(prompt: str) -> bool:
    """Return whether `prompt` ends inside a reasoning block that its chat template opened."""
    return re.search(rf"(?:{OPENING.pattern})(?:thought)?\s*\Z", prompt[-64:]) is not None


def find_reply_start(output: str, starts_in_reasoning: bool = False) -> int | None:
    """Return the index in `output` after any leading reasoning, or None if that reasoning is unfinished.

    `starts_in_reasoning` says that the prompt opened a reasoning block. A closing delimiter with no opening one before
    it implies the same.
    """
    is_reasoning = starts_in_reasoning or _has_unopened_closing(output)
    start = 0
    while is_reasoning or OPENING.match(output, skip_whitespace(output, start)):
        closing = CLOSING.search(output, start)
        if not closing:
            return None
        start = skip_whitespace(output, closing.end())
        is_reasoning = False
    return start


def strip_reasoning(output: str, starts_in_reasoning: bool = False) -> str | None:
    """Return `output` without its reasoning blocks, or None if it holds only unfinished reasoning."""
    start = find_reply_start(output, starts_in_reasoning)
    if start is None:
        return None
    parts = []
    while opening := LATER_OPENING.search(output, start):
        parts.append(output[start : opening.start()])
        closing = CLOSING.search(output, opening.end())
        start = closing.end() if closing else len(output)
    parts.append(output[start:])
    return END_OF_MESSAGE.sub("", "".join(parts))


def skip_whitespace(text: str, start: int) -> int:
    """Return the index of the first character of `text` at or after `start` that is not whitespace."""
    match = WHITESPACE.match(text, start)
    assert match  # the pattern matches the empty string
    return match.end()


def _has_unopened_closing(output: str) -> bool:
    """Return whether the first delimiter in `output` is a closing one that is not quoted."""
    closing = CLOSING.search(output)
    if not closing or OPENING.search(output, 0, closing.start()):
        return False
    is_quoted = output.startswith(QUOTATION_END, closing.end()) and not output.startswith("```", closing.end())
    return not is_quoted
