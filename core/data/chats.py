"""Template filters that extract an input, an answer and a context from a chat log."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shotcaller.data.cells import format_value, get_value
from shotcaller.data.tool_calls import extract_tool_calls, format_tool_calls
from shotcaller.errors import InvalidRowError

# OpenAI's format, and then ShareGPT's.
CHAT_LAYOUTS = [
    {
        "input": "{{ messages | asked }}",
        "output": "{{ messages | replied }}",
        "context": "{{ messages | instructed(row) }}",
    },
    {
        "input": "{{ conversations | asked }}",
        "output": "{{ conversations | replied }}",
        "context": "{{ conversations | instructed(row) }}",
    },
]
ANSWER_TEMPLATE = re.compile(r"\{\{\s*([\w.]+)\s*\|\s*replied\s*\}\}")
ROLE_ALIASES = {
    **dict.fromkeys(["gpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["function", "observation"], "tool"),
    "human": "user",
    "developer": "system",
}


class _Turn(NamedTuple):
    role: str
    content: str
    calls_text: str  # empty if the turn calls no tool
    has_zero_weight: bool  # OpenAI's mark on a reply that a model must not learn

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.content, self.calls_text]))


def extract_input(chat: Any) -> str:
    """Return the user's turn of `chat`. If several turns precede the answer, return each after its role."""
    turns = [turn for turn in _parse_turns(chat) if turn.role != "system"]
    if turns and turns[-1].role == "assistant":
        turns.pop()
    if not any(turn.role == "user" and turn.text.strip() for turn in turns):
        raise InvalidRowError("its chat has no user's turn")
    if len(turns) == 1:
        return turns[0].text
    return "\n".join(f"{turn.role}: {turn.text}" for turn in turns)


def extract_answer(chat: Any) -> str:
    """Return the tool calls or else the text of the last turn of `chat`, or "" if it is not the assistant's."""
    turns = _parse_turns(chat)
    if not turns or turns[-1].role != "assistant":
        return ""
    if turns[-1].has_zero_weight:
        raise InvalidRowError("its chat's last reply has the weight 0")
    return turns[-1].calls_text or turns[-1].content


def find_tool_call_content(record: Any, answer_field: str) -> str | None:
    """Return the text beside the tool calls that `answer_field` reads from `record`, or None if it reads no calls."""
    match = ANSWER_TEMPLATE.fullmatch(answer_field)
    if not match:
        return None
    reply = _parse_turns(get_value(record, match[1]))[-1]
    return reply.content.encode(errors="replace").decode() if reply.calls_text else None


def extract_system_prompt(chat: Any, record: Any = None) -> str:
    """Return the system turns of `chat`, or else the `system` column of `record`, where some formats store them."""
    system_column = (record or {}).get("system")
    texts = [turn.text for turn in _parse_turns(chat) if turn.role == "system"]
    if not texts and isinstance(system_column, str):
        return system_column
    return "\n\n".join(texts)


CHAT_FILTERS: dict[str, Callable[..., str]] = {
    "asked": extract_input,
    "replied": extract_answer,
    "instructed": extract_system_prompt,
}


def _parse_turns(chat: Any) -> list[_Turn]:
    if isinstance(chat, str) or not hasattr(chat, "__iter__") or not all(isinstance(turn, Mapping) for turn in chat):
        # The message is hashed with its example, so it cannot depend on whether the caller uses flags.
        raise InvalidRowError("its chat is not a list of turns (other columns are named with --input and --output)")
    return [_parse_turn(message) for message in chat]


def _parse_turn(message: Mapping[str, Any]) -> _Turn:
    content = message.get("content", message.get("value"))
    role = str(message.get("role") or message.get("from")).casefold()
    if role == "function_call":  # ShareGPT's turn, whose text is the call
        message = {**message, "tool_calls": content}
        content = None
    calls_text = _format_calls(message)
    if content is None and not calls_text:
        # The wording is hashed with its example, so stored runs depend on it.
        raise InvalidRowError("its chat has a turn with no text, or with a tool call")
    role = ROLE_ALIASES.get(role, role)
    if role not in ("system", "user", "assistant", "tool"):
        raise InvalidRowError(f"its chat has a turn by {role!r:.40}, not by the system, the user or the assistant")
    return _Turn(role, "" if content is None else _format_content(content), calls_text, message.get("weight") == 0)


def _format_calls(message: Mapping[str, Any]) -> str:
    if "tool_calls" not in message and "function_call" not in message:
        return ""
    try:
        calls = extract_tool_calls(message)
    except ValueError:
        raise InvalidRowError("its chat has a tool call with no name") from None
    if any(isinstance(call["arguments"], str) for call in calls):
        raise InvalidRowError("its chat has a tool call whose arguments are not valid JSON")
    # The round trip through text converts NumPy's values, and omits the null fields of a sparse struct.
    return format_tool_calls(json.loads(str(format_value(calls)))) if calls else ""


def _format_content(content: Any) -> str:
    if isinstance(content, bool):
        return str(content).lower()
    if isinstance(content, str | int | float):
        return str(content)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise InvalidRowError("its chat holds a turn that is not text, such as an image or an object")
    return "\n".join(part["text"] for part in content)
