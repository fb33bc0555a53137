"""Finds where a reply ends: at a stop string, or where the model starts a further demonstration."""

from collections.abc import Sequence
from dataclasses import dataclass

from shotcaller.graders.reasoning import find_reply_start, skip_whitespace

FENCE = "```"


@dataclass(frozen=True, kw_only=True)
class DemonstrationMarker:
    """Identifies a demonstration in a format such as `{input} → {output}`, which starts with no fixed text."""

    separator: str  # between two demonstrations
    input_suffix: str  # between a demonstration's input and its output


def find_output_end(
    output: str, stops: Sequence[str], marker: DemonstrationMarker | None = None, *, starts_in_reasoning: bool = False
) -> int | None:
    """Return the index in `output` at which the reply ends, or None if it runs to the end.

    The reply ends at the first of `stops`. If `stops` is empty, it ends at the separator before the first
    demonstration that `marker` identifies. `starts_in_reasoning` says that the prompt opened a reasoning block.
    """
    if stops or marker is None:
        return find_stop(output, stops, starts_in_reasoning)
    first_separator_index = find_stop(output, [marker.separator], starts_in_reasoning)
    if first_separator_index is None:
        return None
    suffix_index = output.find(marker.input_suffix, first_separator_index)
    if suffix_index < 0:
        return None
    return max(first_separator_index, output.rfind(marker.separator, 0, suffix_index))


def find_stop(output: str, stops: Sequence[str], starts_in_reasoning: bool = False) -> int | None:
    """Return the index in `output` of the first of `stops` that ends the reply, or None if there is none.

    No stop string matches inside leading reasoning. One that is only whitespace, such as a newline, also does not match
    before the reply's first text, or inside a code fence that opens the reply.
    """
    reply_start = find_reply_start(output, starts_in_reasoning)
    if reply_start is None:
        return None
    text_start = skip_whitespace(output, reply_start)
    if output.startswith(FENCE, text_start):
        fence_end = output.find(FENCE, text_start + len(FENCE))
        text_start = len(output) if fence_end < 0 else fence_end
    indices = (output.find(stop, text_start if stop.isspace() else reply_start) for stop in stops)
    return min((index for index in indices if index >= 0), default=None)
