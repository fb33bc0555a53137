"""The example: one row of a pool or of a set of queries."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shotcaller.data.tool_calls import ToolCallText

if TYPE_CHECKING:
    from shotcaller.data.record_store import RecordReference

type ExampleId = int | str


class Example(NamedTuple):
    """A demonstration or a query. It is a tuple because a large pool creates millions of them."""

    id: ExampleId
    input: str = ""
    output: str | None = None  # None if the cell is empty, which is valid only in a query
    group: str | None = None
    error: str | None = None  # why the record is invalid
    match: str | None = None  # the text that retrievers compare, if it is not the input
    context: str | None = None  # a chat's system turn, or the task's `context`
    gold: str | None = None  # the answer for grading, if it is not the output; a JSON list if there are several
    record_json: str | None = None  # the record as a user's grader receives it; stored and hashed
    tool_call_content: str | None = None  # if the output is a tool call, the text beside it; otherwise None
    kept_record: RecordReference | None = None  # the record for `record`; neither stored with the run nor hashed

    @property
    def answer(self) -> str:
        """The output, or an empty string if there is none."""
        return self.output or ""

    @property
    def demonstration(self) -> tuple[str, str]:
        """The input and the answer, which a prompt shows for a demonstration."""
        if self.tool_call_content is None:
            return self.input, self.output or ""
        answer = ToolCallText(self.output)
        answer.content = self.tool_call_content
        return self.input, answer

    @property
    def query_parts(self) -> tuple[str, str]:
        """The input and the context, which a prompt shows for a query."""
        return self.input, self.context or ""

    @property
    def retrieval_text(self) -> str:
        """The text that retrievers and near-duplicate checks compare."""
        return self.match or self.input

    @property
    def record(self) -> dict[str, Any] | None:
        """A new dict of all the columns of the user's row, or None if the reader did not keep them."""
        if self.kept_record is not None:
            return self.kept_record.load_record()
        return None if self.record_json is None else json.loads(self.record_json)

    def to_public(self, *, is_query: bool = False) -> Example:
        """Return this example as a user's retriever sees it, with `retrieval_text` as its input.

        If `is_query` is true, remove every field that could reveal the answer.
        """
        if is_query:
            return Example(self.id, self.retrieval_text, group=self.group, error=self.error, context=self.context)
        return self._replace(input=self.match) if self.match else self


def build_prompt_parts(
    examples: Sequence[Example], query: Example, instruction: str
) -> tuple[list[tuple[str, str]], str, str]:
    """Return the demonstrations of `examples`, the input of `query`, and the context that applies to all of them.

    If their contexts differ, each precedes its own input. A query without a context takes the one that the examples
    share. A context that equals `instruction` is already in the prompt.
    """
    demonstrations = [example.demonstration for example in examples]
    if not any(example.context for example in examples):
        return demonstrations, *query.query_parts
    query_context, *contexts = ["" if row.context == instruction else row.context or "" for row in (query, *examples)]
    if all(context == query_context for context in contexts):
        return demonstrations, *query.query_parts
    if not query.context and len(set(contexts)) == 1:
        return demonstrations, query.input, contexts[0]
    demonstrations = [
        (prepend_text(context, input_text), answer)
        for context, (input_text, answer) in zip(contexts, demonstrations, strict=True)
    ]
    return demonstrations, prepend_text(query_context, query.input), ""


def prepend_text(prefix: str, input_text: str) -> str:
    """Return `prefix` and `input_text` with a blank line between them, or only the one that is not blank."""
    return "\n\n".join(text for text in (prefix, input_text) if text.strip())
