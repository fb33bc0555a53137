"""Parses the response of an OpenAI-compatible server."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from shotcaller.data.tool_calls import extract_tool_calls, format_tool_calls
from shotcaller.generators.base import Completion, SamplingParams, truncate_reply
from shotcaller.graders.finish_reasons import REFUSED, STOPPED, parse_finish_reason

MAX_TOKEN_COUNT = 2**31


class IncompleteResponseError(Exception):
    """The server did not finish the request, which may succeed if it is sent again."""


def parse_response(response: Any, params: SamplingParams, *, is_chat: bool) -> Completion:
    """Return the first choice of `response`, cut where `params` end the output.

    `is_chat` says that `response` is a chat completion.
    """
    choice = response["choices"][0]
    message = choice["message"] if is_chat else {"content": choice["text"]}
    finish_reason = parse_finish_reason(choice.get("finish_reason"))
    if finish_reason is None:
        raise IncompleteResponseError(f"the server's finish reason is {choice['finish_reason']!r:.80}")
    text, refusal = _extract_text_and_refusal(message)
    if refusal:
        text = str(refusal)
        finish_reason = REFUSED
    calls_tool = message.get("tool_calls") or message.get("function_call")
    if calls_tool and not refusal:
        with suppress(ValueError):  # a call without a name is no answer
            text = format_tool_calls(extract_tool_calls(message))
    if text is None and finish_reason == STOPPED and not calls_tool:
        raise IncompleteResponseError("the server's reply has null content")
    return replace(
        truncate_reply(text or "", params, is_chat=is_chat, finish_reason=finish_reason),
        output_token_count=_get_token_count(response, "completion_tokens"),
        prompt_token_count=_get_token_count(response, "prompt_tokens"),
    )


def _extract_text_and_refusal(message: Any) -> tuple[Any, Any]:
    """Return the text and the refusal of `message`, whose content is a string, null or a list of parts."""
    content = message.get("content")
    refusal = message.get("refusal")
    if not isinstance(content, list):
        return content, refusal
    refusal = refusal or "".join(part["refusal"] for part in content if part["type"] == "refusal")
    text = "".join(part["text"] for part in content if part["type"] == "text")
    return text, refusal


def _get_token_count(response: Any, name: str) -> int:
    """Return the usage count `name`, or 0 if it is missing or invalid, which must not fail the request."""
    try:
        count = int(response["usage"][name])
    except LookupError, TypeError, ValueError, OverflowError:
        return 0
    return count if 0 <= count < MAX_TOKEN_COUNT else 0
