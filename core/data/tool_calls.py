"""Converts tool calls between chat messages and the text that prompts show and graders compare."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

# Chat APIs reject a call that no result follows, and a demonstration has none.
PLACEHOLDER_RESULT = "ok"


class ToolCallText(str):
    """An answer that `format_tool_calls` wrote. `content` is the text that accompanied the calls."""

    content = ""


def extract_tool_calls(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the name and the arguments of each call in the `tool_calls` or the `function_call` of `message`.

    Arguments that are not valid JSON remain a string. Raise `ValueError` if a call has no name.
    """
    calls = message.get("tool_calls")
    if calls is None or (hasattr(calls, "__len__") and not len(calls)):
        calls = [message["function_call"]] if message.get("function_call") else []
    calls = _parse_json_text(calls)
    if isinstance(calls, str | Mapping) or not isinstance(calls, Iterable):
        calls = [calls]
    return [_parse_call(call) for call in calls]


def format_tool_calls(calls: Sequence[Mapping[str, Any]]) -> str:
    """Return one of `calls` as a JSON object, and several as a list. Equal calls have equal text."""
    texts = [
        f'{{"name": {_format_json(call["name"])}, "arguments": {_format_json(call["arguments"])}}}' for call in calls
    ]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


def transform_answer(answer: str, transform: Callable[[str], str]) -> str:
    """Apply `transform` to the text of `answer`, which remains a `ToolCallText` if it is one."""
    if not isinstance(answer, ToolCallText):
        return transform(answer)
    transformed = ToolCallText(transform(answer))
    transformed.content = transform(answer.content)
    return transformed


def build_answer_messages(answer: str, turn_index: int) -> list[dict[str, Any]]:
    """Return the assistant's message for `answer` and, if it is a `ToolCallText`, a result for each of its calls.

    `turn_index` makes the IDs of the calls unique in a chat.
    """
    if not isinstance(answer, ToolCallText):
        return [{"role": "assistant", "content": answer}]
    document = json.loads(answer)
    calls = []
    results = []
    for index, call in enumerate(document if isinstance(document, list) else [document]):
        call_id = f"c{turn_index:05}{index:03}"  # Mistral requires nine letters or digits
        function = {"name": call["name"], "arguments": _format_json(call["arguments"])}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": PLACEHOLDER_RESULT, "tool_call_id": call_id})
    return [{"role": "assistant", "content": answer.content, "tool_calls": calls}, *results]


def flatten_tool_calls(messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `messages` with the calls that `build_answer_messages` wrote as text, which any chat template renders."""
    flattened = []
    for message in messages:
        if message.get("tool_calls"):
            flattened.append({"role": "assistant", "content": format_tool_calls(extract_tool_calls(message))})
        elif message["role"] != "tool":
            flattened.append(message)
    return flattened


def _parse_call(call: Any) -> dict[str, Any]:
    function = _parse_json_text(call)
    if isinstance(function, Mapping):
        function = function.get("function") or function
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")
    return {"name": function["name"], "arguments": _parse_json_text(function.get("arguments") or {})}


def _parse_json_text(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
