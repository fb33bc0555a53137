"""Wraps a model's tokenizer so that the user's text is never encoded as a control token."""

import datetime
import json
import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import AddedToken, normalizers

from shotcaller.graders.reasoning import THINK_CLOSE, THINK_OPEN
from shotcaller.prompts.control_tokens import COMMON_TOKEN_PATTERNS, WORD_JOINER, compile_token_start_pattern
from shotcaller.prompts.task import DEFAULT_TEMPLATE_DATE, Message

TokenIds = np.ndarray

# Unicode noncharacters that are inserted into the text of a control token, so that it is not recognized. The tokenizer
# matches control tokens before it normalizes, and an added normalizer then removes the marker.
ESCAPE_MARKER = "\ufdd0\ufdef\ufdd7"
BRACKETED_TOKEN = re.compile(r"[<\[].+[>\]]")
PROBE_INSTRUCTION = "shotcaller0instruction"


def count_common_prefix(first: TokenIds, second: TokenIds) -> int:
    """Return the number of leading tokens that `first` and `second` have in common."""
    length = min(len(first), len(second))
    mismatches = first[:length] != second[:length]
    return int(mismatches.argmax()) if mismatches.any() else length


class Tokenizer:
    """Encodes text with the Transformers tokenizer `pretrained`, which the constructor modifies in place."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self.chat_template: str = str(pretrained.chat_template or "")
        self.eos_token_id: int | None = pretrained.eos_token_id
        self._backend.no_truncation()
        self._backend.no_padding()

        # Some models do not mark their turn tokens as special, so bracketed added tokens are control tokens too.
        added_tokens = self._backend.get_added_tokens_decoder().values()
        control_tokens = [token for token in added_tokens if token.special or BRACKETED_TOKEN.fullmatch(token.content)]
        _install_escape_normalizer(self._backend, control_tokens)
        self._control_tokens: list[str] = [token.content for token in control_tokens]
        # Chat templates split messages at the think tags, whether or not those are tokens.
        self._control_start = compile_token_start_pattern({*self._control_tokens, THINK_OPEN, THINK_CLOSE})
        # Other control tokens, such as <filename>, delimit no turn and are ordinary text for most models.
        template_text = f"{self.chat_template} {pretrained.bos_token} {pretrained.eos_token}"
        delimiters = [token for token in self._control_tokens if token in template_text and token[0] in "<["]
        self._delimiter_start = compile_token_start_pattern(delimiters, COMMON_TOKEN_PATTERNS)

        adds_bos = self._backend.encode("a").ids[0] == pretrained.bos_token_id
        self._bos_ids = [pretrained.bos_token_id] if adds_bos else []

    def escape_text(self, text: str) -> str:
        """Return `text` with `ESCAPE_MARKER` inside each control token, which is then encoded as ordinary text."""
        return self._control_start.sub(lambda match: match[0] + ESCAPE_MARKER, text)

    @staticmethod
    def unescape_text(text: str) -> str:
        """Return `text` without the markers that `escape_text` inserts."""
        return text.replace(ESCAPE_MARKER, "")

    def insert_word_joiners(self, text: str) -> str:
        """Return `text` with `WORD_JOINER` inside each token that delimits a turn, in this or a common chat format."""
        if "<" not in text and "[" not in text:
            return text
        return self._delimiter_start.sub(lambda match: match[0] + WORD_JOINER, text)

    def find_control_token(self, text: str) -> str | None:
        """Return a control token of this model that occurs in `text`, or None."""
        if not self._control_start.search(text):
            return None
        return next((token for token in self._control_tokens if token in text), None)

    @property
    def writes_date(self) -> bool:
        """Whether the chat template reads the clock."""
        return "strftime_now" in self.chat_template

    @property
    def ignores_system_message(self) -> bool:
        """Whether the chat template omits a system message without raising an error."""
        return any(PROBE_INSTRUCTION not in text for text in self._system_message_probes)

    @property
    def supports_system_message(self) -> bool:
        """Whether the chat template renders a system message."""
        return bool(self._system_message_probes) and not self.ignores_system_message

    @cached_property
    def _system_message_probes(self) -> list[str]:
        """A zero-shot and a one-shot chat with a system message, or an empty list if the template rejects them."""
        system = {"role": "system", "content": PROBE_INSTRUCTION}
        user = {"role": "user", "content": "x"}
        chats = [[system, user], [system, user, {"role": "assistant", "content": "y"}, user]]
        try:
            return [self.render_chat(chat, uses_thinking=False) for chat in chats]
        except TemplateError:
            return []

    def render_chat(
        self, messages: Sequence[Message], *, uses_thinking: bool, date: str = DEFAULT_TEMPLATE_DATE
    ) -> str:
        """Apply the chat template to `messages`, and return text in which only its own control tokens are unescaped.

        A template that reads the clock gets the start of the day `date`.
        """
        escaped_messages = [{**message, "content": self.escape_text(message["content"])} for message in messages]
        return self._pretrained.apply_chat_template(
            escaped_messages,
            chat_template=_pin_date(self._pretrained.get_chat_template(), date) if self.writes_date else None,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=uses_thinking,
        )

    def encode_escaped(self, texts: Sequence[str], *, add_bos: bool) -> list[TokenIds]:
        """Encode `texts`, which are already escaped. `add_bos` prepends the BOS token if the model expects one."""
        prefix_ids = self._bos_ids if add_bos else []
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(prefix_ids + encoding.ids, np.int32) for encoding in encodings]

    def encode_texts(self, texts: Sequence[str]) -> list[TokenIds]:
        """Escape and encode `texts`, each after the BOS token if the model expects one."""
        return self.encode_escaped([self.escape_text(text) for text in texts], add_bos=True)

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, including any special tokens."""
        return self._backend.decode(token_ids, skip_special_tokens=False)


def _install_escape_normalizer(backend: Any, control_tokens: list[AddedToken]) -> None:
    """Make `backend` match `control_tokens` before it normalizes, and remove `ESCAPE_MARKER` when it normalizes."""
    unnormalized_tokens = [
        AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False)
        for token in control_tokens
        if token.normalized
    ]
    backend.add_tokens(unnormalized_tokens)
    marker_remover = normalizers.Replace(ESCAPE_MARKER, "")
    if backend.normalizer:
        backend.normalizer = normalizers.Sequence([marker_remover, backend.normalizer])
    else:
        backend.normalizer = marker_remover


@cache
def _pin_date(template: str, date: str) -> str:
    """Return `template` after a macro that replaces `strftime_now`, since transformers passes it no functions."""
    time = datetime.datetime.fromisoformat(date).replace(tzinfo=datetime.UTC)
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filters = "".join(f" | replace('{directive}', {json.dumps(time.strftime(directive))})" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template
