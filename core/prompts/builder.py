"""Builds complete prompts and their token ids, as plain text or through the model's chat template."""

import re
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import Any

from jinja2 import TemplateError

from shotcaller.data.tool_calls import flatten_tool_calls, transform_answer
from shotcaller.errors import ShotcallerError, format_option, summarize_error
from shotcaller.graders.reasoning import THINK_CLOSE, THINK_OPEN, is_reasoning_open
from shotcaller.prompts.control_tokens import remove_word_joiners
from shotcaller.prompts.task import DEFAULT_TEMPLATE_DATE, Demonstrations, Message, Task
from shotcaller.prompts.tokenizer import TokenIds, Tokenizer, count_common_prefix

# The demonstrations, the query's input text and, optionally, its context.
PromptParts = tuple[Demonstrations, str] | tuple[Demonstrations, str, str]

# These stand for an input and an answer in the prompts that probe how the format and the tokenizer treat an answer.
PROBE_INPUT = "x"
PROBE_ANSWER = "shotcaller0answer"
ANSWER_LOOKAHEAD_CHARACTERS = 32  # after the answers' common prefix; later text does not change its tokens
ANSWER_BATCH_SIZE = 256


@dataclass(frozen=True)
class PromptBuilder:
    """Renders and encodes the prompts of `task` for the model that `tokenizer` belongs to."""

    task: Task
    tokenizer: Tokenizer
    uses_chat: bool
    uses_thinking: bool
    date: str = DEFAULT_TEMPLATE_DATE  # for a chat template that reads the clock

    def build_text(self, demonstrations: Demonstrations, input_text: str, context: str = "") -> str:
        """Return the text of the prompt with `demonstrations` and `context` for the query `input_text`."""
        return self.tokenizer.unescape_text(self._render_prompt(demonstrations, input_text, context))

    def export_prompt(
        self, demonstrations: Demonstrations, input_text: str, context: str = "", *, is_for_other_model: bool = False
    ) -> tuple[str, list[Message]]:
        """Return a prompt as text and as messages for another program to tokenize, in which the data opens no turn.

        Unless `is_for_other_model`, the messages have only roles that this model's chat template renders.
        """
        protect_text = self.tokenizer.insert_word_joiners
        pairs = [
            (protect_text(question), transform_answer(answer, protect_text)) for question, answer in demonstrations
        ]
        parts = (pairs, protect_text(input_text), protect_text(context))
        messages = self.task.build_messages(*parts)
        if self.uses_chat and not is_for_other_model:
            messages = self._merge_unsupported_system_message(messages)
        return self.build_text(*parts), messages

    def encode_prompts(self, prompts: Sequence[PromptParts]) -> list[TokenIds]:
        """Return the token ids of `prompts`. Each is encoded whole, because tokens can merge across its parts."""
        return self._encode_texts([self._render_prompt(*prompt) for prompt in prompts])

    def encode_rendered_prompts(self, prompts: Sequence[tuple[str, list[Message]]]) -> list[TokenIds]:
        """Return the token ids of `prompts`, which were built for another model, each as plain text and as messages."""
        texts = []
        for text, messages in prompts:
            if self.uses_chat:
                restored = [{**message, "content": remove_word_joiners(message["content"])} for message in messages]
                texts.append(self._render_messages(restored))
            else:
                texts.append(self.tokenizer.escape_text(remove_word_joiners(text)))
        return self._encode_texts(texts)

    @property
    def starts_in_reasoning(self) -> bool:
        """Whether every prompt ends inside a reasoning block that the chat template opened."""
        return is_reasoning_open(self._render_prompt([], PROBE_INPUT))

    def find_answer_prefix_ids(self, answers: Collection[str]) -> list[int]:
        """Return the formatting tokens with which all `answers` begin, such as the space token before a digit."""
        common_length = _count_common_items(answers)
        answer_starts = sorted({answer[: common_length + ANSWER_LOOKAHEAD_CHARACTERS] for answer in answers})
        prefix_ids = self._find_common_answer_ids(answer_starts)

        # Generation is forced through the prefix, so it must never hold a part of the answer itself: no digit of years
        # that all begin with 19, no partial word, and nothing but whitespace if there is only one answer.
        allowed_text = ""
        if len(answers) > 1:
            allowed_text = re.split(r"\d", answer_starts[0][:common_length])[0]
        next_characters = (start[len(allowed_text) : len(allowed_text) + 1] for start in answer_starts)
        if any(character.isalpha() for character in next_characters):
            allowed_text = allowed_text.rstrip(string.ascii_letters)
        while len(self.tokenizer.decode_tokens(prefix_ids).strip()) > len(allowed_text.strip()):
            prefix_ids.pop()
        return prefix_ids

    def encode_continuations(self, answers: Sequence[str]) -> tuple[int, list[TokenIds]]:
        """Return how many of a prompt's last tokens merge with `answers`, and each answer's tokens from there on.

        Each continuation includes the token that terminates the answer. Without it, an answer could never be more
        probable than another answer that is a prefix of it.
        """
        probe_text = self._render_prompt([], PROBE_INPUT)
        terminator = self._render_answer_terminator()
        answered_texts = [probe_text + self._render_answer(answer) for answer in answers]
        (probe_ids,) = self._encode_texts([probe_text])
        answered_ids = self._encode_texts(answered_texts)
        terminated_ids = self._encode_texts([text + terminator for text in answered_texts])

        start = min(count_common_prefix(probe_ids, terminated) for terminated in terminated_ids)
        ends = [
            max(len(answered), count_common_prefix(answered, terminated) + 1)
            for answered, terminated in zip(answered_ids, terminated_ids, strict=True)
        ]
        # If one answer continues another after a line break, the shorter one needs more of its terminator to differ.
        sorted_indices = sorted(range(len(answers)), key=lambda index: terminated_ids[index].tobytes())
        for first, second in pairwise(sorted_indices):
            distinct_length = count_common_prefix(terminated_ids[first], terminated_ids[second]) + 1
            ends[first] = max(ends[first], distinct_length)
            ends[second] = max(ends[second], distinct_length)

        continuation_ids = [terminated[start:end] for terminated, end in zip(terminated_ids, ends, strict=True)]
        return len(probe_ids) - start, continuation_ids

    def _find_common_answer_ids(self, answers: list[str]) -> list[int]:
        """Return the tokens after a prompt that all `answers` share, or none if an answer merges with the prompt."""
        probe_text = self._render_prompt([], PROBE_INPUT)
        probe_ids = self._encode_texts([probe_text])[0].tolist()
        common_ids: list[int] = []
        for batch in batched(answers, ANSWER_BATCH_SIZE, strict=False):
            texts = [probe_text + self._render_answer(answer) for answer in batch]
            sequences = [token_ids.tolist() for token_ids in self._encode_texts(texts)]
            if common_ids:
                sequences.append(common_ids)
            common_ids = sequences[0][: _count_common_items(sequences)]
            if len(common_ids) <= len(probe_ids) or common_ids[: len(probe_ids)] != probe_ids:
                return []
        return common_ids[len(probe_ids) :]

    def _render_answer_terminator(self) -> str:
        """Return the escaped text that follows the answer of a demonstration."""
        if self.uses_chat:
            text = self._apply_chat_template(
                [
                    {"role": "user", "content": PROBE_INPUT},
                    {"role": "assistant", "content": PROBE_ANSWER},
                    {"role": "user", "content": PROBE_INPUT},
                ]
            )
        else:
            text = self._render_prompt([(PROBE_INPUT, PROBE_ANSWER)], PROBE_INPUT)
        return text.partition(PROBE_ANSWER)[2]

    def _render_answer(self, answer: str) -> str:
        """Return `answer` as the escaped text that follows a prompt."""
        return self.tokenizer.escape_text(answer if self.uses_chat else self.task.output_prefix + answer)

    def _render_prompt(self, demonstrations: Demonstrations, input_text: str, context: str = "") -> str:
        """Return a prompt as escaped text."""
        if self.uses_chat:
            return self._render_messages(self.task.build_messages(demonstrations, input_text, context))
        return self.tokenizer.escape_text(self.task.format_prompt(demonstrations, input_text, context))

    def _render_messages(self, messages: list[Message]) -> str:
        text = self._apply_chat_template(flatten_tool_calls(messages))
        # Some templates always open a reasoning block. Closing it immediately disables thinking.
        if not self.uses_thinking and text.rstrip().endswith(THINK_OPEN):
            return f"{text}\n{THINK_CLOSE}\n\n"
        return text

    def _apply_chat_template(self, messages: list[Message]) -> str:
        messages = self._merge_unsupported_system_message(messages)
        try:
            return self.tokenizer.render_chat(messages, uses_thinking=self.uses_thinking, date=self.date)
        except TemplateError as error:
            raise ShotcallerError(
                f"The model's chat template fails ({summarize_error(error)}): use {format_option('chat', False)}."
            ) from None

    def _merge_unsupported_system_message(self, messages: list[Message]) -> list[Message]:
        """Prepend the system message to the first user message if the chat template rejects or ignores it."""
        if messages[0]["role"] != "system" or self.tokenizer.supports_system_message:
            return messages
        system_message, first_message, *other_messages = messages
        merged_content = f"{system_message['content']}\n\n{first_message['content']}"
        return [{**first_message, "content": merged_content}, *other_messages]

    def _encode_texts(self, escaped_texts: Sequence[str]) -> list[TokenIds]:
        # A chat template writes its own BOS token.
        return self.tokenizer.encode_escaped(escaped_texts, add_bos=not self.uses_chat)


def _count_common_items(sequences: Collection[Any]) -> int:
    """Return the length of the common prefix of `sequences`, which is that of their minimum and their maximum."""
    minimum = min(sequences)
    maximum = max(sequences)
    for index, item in enumerate(minimum):
        if item != maximum[index]:
            return index
    return len(minimum)
