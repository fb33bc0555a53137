"""Where `SamplingParams` end an output."""

import pytest

from shotcaller.generators.base import Completion, SamplingParams, truncate_reply
from shotcaller.graders.stops import DemonstrationMarker


def test_earliest_stop_string_ends_the_output():
    assert SamplingParams(8, stops=["\n", ";"]).find_output_end("a;b\nc") == 1


def test_next_demonstration_ends_the_output_if_there_is_no_stop_string():
    params = SamplingParams(8, demonstration_marker=DemonstrationMarker(separator="\n", input_suffix=" -> "))
    assert truncate_reply("red\napple -> blue", params, is_chat=True).output == "red"
    assert truncate_reply("red\nor blue", params, is_chat=True).output == "red\nor blue"


@pytest.mark.parametrize(
    ("text", "is_chat", "finish_reason", "expected"),
    [
        (" red", False, "length", Completion(" red", "length", 0)),
        (" red", True, "stop", Completion("red", "stop", 0)),
        (" red\nInput: more", False, "length", Completion(" red", "stop", 0, whole_output="red\nInput: more")),
        ("red\n ", True, "length", Completion("red", "stop", 0)),
        ("no\nthanks", True, "refused", Completion("no", "refused", 0, whole_output="no\nthanks")),
        ("a\ud83d", True, "stop", Completion("a?", "stop", 0)),
    ],
)
def test_reply_is_truncated_at_the_stop_string(text, is_chat, finish_reason, expected):
    params = SamplingParams(8, stops=["\n"])
    assert truncate_reply(text, params, is_chat=is_chat, finish_reason=finish_reason) == expected
