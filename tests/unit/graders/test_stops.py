"""Where a reply ends."""

import pytest

from shotcaller.graders.stops import DemonstrationMarker, find_output_end, find_stop

ARROW_MARKER = DemonstrationMarker(separator="\n", input_suffix=" →")


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("\n\n red\nmore", "\n\n red"),
        ("\n\nInput: x\nOutput: y", "\n"),
        ("```sql\nSELECT 1\n```\nmore", "```sql\nSELECT 1\n```"),
        ("[THINK]a\nb[/THINK]\nred\nmore", "[THINK]a\nb[/THINK]\nred"),
    ],
)
def test_a_newline_stops_only_after_the_first_text(output, expected):
    assert output[: find_stop(output, ["\n", "\nInput:"])] == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (" 7\n9 + 9 → 18", " 7"),
        ("3 + 4\nis 7\n9 + 9 → 18\n1 + 1 → 2", "3 + 4\nis 7"),
        ("3 + 4 → 7\nDone.", "3 + 4 → 7\nDone."),
        ("<think>a\nb → c</think>7", "<think>a\nb → c</think>7"),
    ],
)
def test_without_stop_strings_a_reply_ends_at_the_next_demonstration(output, expected):
    assert output[: find_output_end(output, [], ARROW_MARKER)] == expected


def test_stop_strings_override_the_demonstration_marker():
    assert find_output_end("7\n9 + 9 → 18;", [";"], ARROW_MARKER) == len("7\n9 + 9 → 18")


def test_no_demonstration_starts_inside_reasoning_that_the_prompt_opened():
    assert find_output_end("a\nb → c", [], ARROW_MARKER, starts_in_reasoning=True) is None
