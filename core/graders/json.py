"""The `json` grader, which compares JSON values."""

import json
import re

from shotcaller.graders.answer_format import AnswerFormat, get_only_answer
from shotcaller.graders.statements import StatementType

CONTAINER_START = re.compile(r"""\{(?=\s*(?:["'}]|\w+\s*:))|\[(?=\s*(?:["'\[\]{\d-]|true|false|null))""")
STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
# Stands for a container, so that no cue matches inside its strings. It holds the container's index.
PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")
WRAPPING_CHARACTERS = " \n\t*_`."
BRACKET_DEPTH_CHANGES = {"{": 1, "[": 1, "}": -1, "]": -1}


class JsonFormat(AnswerFormat):
    """A JSON value, with sorted keys. A part of an invalid container is never an answer."""

    cue_nouns = "json|output|result"
    accepts_alternatives = False
    has_multiline_answers = True
    extra_output_tokens = 64  # for indentation

    def extract_answer(self, reply: str, *, is_truncated: bool = False) -> str | None:
        """Return the JSON value that is all of `reply`, or else the one that it presents as its answer."""
        if answer := _canonicalize_json(reply):
            return answer
        text, containers = _replace_containers(reply)
        answer = super().extract_answer(text, is_truncated=is_truncated)
        placeholder = PLACEHOLDER.fullmatch(answer or "")
        return containers[int(placeholder[1])] if placeholder else answer

    def normalize_reply(self, reply: str) -> str:
        """Return `reply` unchanged, since the typography inside a JSON string is significant."""
        return reply

    def parse_line(self, line: str) -> str | None:
        """Parse `line` as a JSON scalar or as the placeholder of a container."""
        line = line.strip(WRAPPING_CHARACTERS)
        return line if PLACEHOLDER.fullmatch(line) else _canonicalize_json(line)

    def parse_statement(self, text: str, statement_type: StatementType) -> str | None:
        """Parse the value that is all of `text`, or else its only container."""
        return self.parse_line(text) or self.find_implicit_answer(text, is_truncated=False)

    def find_implicit_answer(self, reply: str, is_truncated: bool) -> str | None:
        """Return the placeholder of the only container in `reply` that does not follow "not"."""
        matches = PLACEHOLDER.finditer(reply)
        return get_only_answer(match[0] for match in matches if not reply.endswith("not ", 0, match.start()))


def _replace_containers(reply: str) -> tuple[str, list[str | None]]:
    """Replace each outermost object or array by a placeholder. Also return their canonical forms, None if invalid."""
    reply = PLACEHOLDER.sub("", reply)
    parts = []
    container_indices: dict[str | None, int] = {}
    end = 0
    while opening := CONTAINER_START.search(reply, end):
        parts.append(reply[end : opening.start()])
        end = _find_container_end(reply, opening.start())
        container = _canonicalize_json(reply[opening.start() : end])
        container_index = container_indices.setdefault(container, len(container_indices))
        parts.append(f"\ue000{container_index}\ue001")
    parts.append(reply[end:])
    return "".join(parts), list(container_indices)


def _find_container_end(text: str, start: int) -> int:
    depth = 0
    for token in STRING_OR_BRACKET.finditer(text, start):
        depth += BRACKET_DEPTH_CHANGES.get(token[0], 0)
        if depth == 0:
            return token.end()
    return len(text)


def _canonicalize_json(text: str) -> str | None:
    try:
        return json.dumps(json.loads(text, parse_float=_parse_float), sort_keys=True)
    except ValueError, RecursionError:
        return None


def _parse_float(text: str) -> int | float:
    """Parse `text` as an integer if it has no fractional part, so that 1.0 equals 1."""
    number = float(text)
    return int(number) if number.is_integer() else number
