"""The `text` grader, which compares whole replies exactly."""

import re

from shotcaller.graders.answer_format import AnswerFormat

WHOLE_FENCE = re.compile(r"(`{3,}+|~{3,}+)(?:[\w+#.-]*[ \t]*\r?\n)?((?:(?!\1).)*+)\1", re.DOTALL)


class TextFormat(AnswerFormat):
    """The whole reply, compared exactly."""

    extracts_answer = False

    def extract_answer(self, reply: str, *, is_truncated: bool = False) -> str | None:
        """Return `reply` without its outer whitespace, and without a code fence that encloses all of it."""
        fence = WHOLE_FENCE.fullmatch(reply.strip())
        text = fence[2] if fence else reply
        return text.strip() or None
