"""Keeps the text of control tokens in the data inert in a `prompt` or `messages` that another program tokenizes."""

import re
from collections.abc import Iterable

WORD_JOINER = "\u2060"  # invisible; inside the text of a control token, it keeps a tokenizer from matching the token
# The turn delimiters of ChatML, Llama, Phi, gpt-oss, DeepSeek, Gemma and Mistral, after their first character.
COMMON_TOKEN_PATTERNS = (
    r"<(?=[|\uff5c][\w\u2581/-]{1,40}[|\uff5c]?>|\w{1,40}\|>|(?:start|end)_of_turn>|</?SYS>>)",
    r"\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])",
)
_INSERTED_JOINER = re.compile(rf"(?<=[<\[]){WORD_JOINER}")


def compile_token_start_pattern(tokens: Iterable[str], other_patterns: Iterable[str] = ()) -> re.Pattern[str]:
    """Compile a pattern that matches the first character of each occurrence of `tokens`, and `other_patterns`."""
    patterns = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens]
    return re.compile("|".join([*patterns, *other_patterns]))


def remove_word_joiners(text: str) -> str:
    """Return `text` without the word joiners that `Tokenizer.insert_word_joiners` inserts."""
    return _INSERTED_JOINER.sub("", text) if WORD_JOINER in text else text
