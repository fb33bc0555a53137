"""Why an output ended: the values of the column `finish`, and the names that servers use for them."""

STOPPED = "stop"
TRUNCATED = "length"
REFUSED = "refused"
FINISH_REASONS = {
    **dict.fromkeys([STOPPED, "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call"], STOPPED),
    **dict.fromkeys([TRUNCATED, "max_tokens", "max_output_tokens", "model_length"], TRUNCATED),
    **dict.fromkeys([REFUSED, "refusal", "content_filter", "safety", "recitation", "prohibited_content"], REFUSED),
}


def parse_finish_reason(finish_reason: object) -> str | None:
    """Map a server's `finish_reason` to `STOPPED`, `TRUNCATED` or `REFUSED`, or to None if it is a failure or unknown.

    A missing reason means `STOPPED`.
    """
    return FINISH_REASONS.get(str(finish_reason or STOPPED).lower())
