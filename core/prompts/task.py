"""The definition of a task: which columns to read, how to format a prompt, and how to grade an output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shotcaller.data.tool_calls import build_answer_messages
from shotcaller.graders.base import Grader
from shotcaller.graders.registry import create_grader
from shotcaller.graders.stops import DemonstrationMarker

DEFAULT_TEMPLATE_DATE = "2024-07-26"  # what Llama's chat templates write when they have no clock

Message = dict[str, Any]
Demonstrations = Sequence[tuple[str, str]]  # pairs of input and output text, in prompt order


@dataclass(frozen=True)
class Task:
    """The column layouts, prompt format, stop strings and grader of one task.

    The user's text is concatenated with the parts of the format and never interpolated, so braces in it are literal.
    """

    layouts: Sequence[Mapping[str, str | Sequence[str]]] = ({},)  # the first whose columns a file has is used
    label_names: Mapping[str, str] = field(default_factory=dict)  # maps a stored answer to its text in a prompt
    instruction: str = ""
    input_prefix: str = "Input: "
    input_suffix: str = "\nOutput:"
    # A query does not end in this prefix, because most tokenizers merge the space with the answer's first word.
    output_prefix: str = " "
    separator: str = "\n\n"
    # The texts before and after the demonstrations. With a frame, a chat prompt is a single user turn.
    frame: Sequence[str] = ()
    uses_chat: bool = False  # applies only to a model that has a chat template
    is_multiline: bool = False
    stops: Sequence[str] = ()
    max_new_tokens: int | None = None
    grader: Grader = field(default_factory=lambda: create_grader("text"))

    def format_query(self, input_text: str) -> str:
        """Return `input_text` in the task's format, up to the point at which the model continues."""
        return self.input_prefix + input_text + self.input_suffix

    def format_demonstration(self, input_text: str, output_text: str) -> str:
        """Return `input_text` and its answer `output_text` in the task's format."""
        return self.format_query(input_text) + self.output_prefix + output_text

    def format_prompt(self, demonstrations: Demonstrations, input_text: str, context: str = "") -> str:
        """Return the plain prompt: the instruction, `context`, `demonstrations`, and the query `input_text`."""
        body = self.separator.join(self.format_demonstration(*demonstration) for demonstration in demonstrations)
        query = self.format_query(input_text)
        if self.frame and demonstrations:
            header, footer = self.frame
            return _join_non_empty("\n", [self.instruction, context, header, body, footer, query])
        return _join_non_empty(self.separator, [self.instruction, context, body, query])

    def build_messages(self, demonstrations: Demonstrations, input_text: str, context: str = "") -> list[Message]:
        """Return the chat messages for the query `input_text`.

        The instruction and `context` form the system message, and each of `demonstrations` is a user turn and an
        assistant turn. A task with a frame instead has its plain prompt as the only message.
        """
        if self.frame:
            return [{"role": "user", "content": self.format_prompt(demonstrations, input_text, context)}]
        messages: list[Message] = []
        system_text = _join_non_empty("\n\n", [self.instruction, context])
        if system_text:
            messages.append({"role": "system", "content": system_text})
        for index, (demonstration_input, demonstration_output) in enumerate(demonstrations):
            messages.append({"role": "user", "content": demonstration_input})
            messages.extend(build_answer_messages(demonstration_output, index))
        messages.append({"role": "user", "content": input_text})
        return messages

    @property
    def has_system_message(self) -> bool:
        """Whether the chat messages may start with a system message."""
        has_context = any(layout.get("context") for layout in self.layouts)
        return not self.frame and (bool(self.instruction) or has_context)

    @property
    def demonstration_stops(self) -> list[str]:
        """The start of a further demonstration, as a stop string. The list is empty if the format has no prefix."""
        prefix = self.input_prefix.strip()
        return ["\n" + prefix] if prefix else []

    @property
    def demonstration_marker(self) -> DemonstrationMarker | None:
        """What identifies a further demonstration where no stop string can, or None if the format has no such text."""
        if not self.input_suffix.strip():
            return None
        return DemonstrationMarker(separator=self.separator or "\n", input_suffix=self.input_suffix)

    def get_default_stops(self, *, is_chat: bool, is_multiline: bool = False) -> list[str]:
        """Return the stop strings to use if the settings give none.

        `is_chat` says that the model ends its own turn, and `is_multiline` that a reply may have several lines.
        """
        if self.stops:
            return list(self.stops)
        if is_chat:
            return self.demonstration_stops
        if self.is_multiline or is_multiline or self.grader.has_multiline_answers:
            return self.demonstration_stops or [self.separator]
        return ["\n"]


def _join_non_empty(separator: str, parts: list[str]) -> str:
    return separator.join(part for part in parts if part)
