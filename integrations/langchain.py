"""A LangChain example selector."""

from collections.abc import Mapping
from typing import Any, Literal

from shotcaller.errors import ShotcallerError
from shotcaller.imports import require_module
from shotcaller.integrations.record_selector import RecordSelector

require_module("langchain_core", "langchain")
from langchain_core.example_selectors import BaseExampleSelector  # noqa: E402

F_STRING_ESCAPES = str.maketrans({"{": "{{", "}": "}}"})
JINJA_ESCAPES = str.maketrans({"{": "{{ '{' }}"})


class ExampleSelector(BaseExampleSelector):
    """Selects examples from `pool` with the `settings` of `Selector`. The query is the variables that `input` names.

    `FewShotPromptTemplate` formats its examples twice and chat templates once, and a selector cannot tell which one
    calls it. So a pool that has braces requires `escape_braces`: True for the former, or "jinja2" if that is its
    `template_format`, and False for the latter.
    """

    def __init__(
        self, pool: Any = (), *, escape_braces: bool | Literal["jinja2"] | None = None, **settings: Any
    ) -> None:
        self.escape_braces = escape_braces
        self.record_selector = RecordSelector(pool, **settings)
        for record in self.record_selector.records:
            self._validate_braces(record)

    def add_example(self, example: dict[str, str]) -> int:
        """Add `example` to the pool, and return its index."""
        self._validate_braces(example)
        return self.record_selector.add_record(dict(example))

    def select_examples(self, input_variables: dict[str, str]) -> list[dict[str, Any]]:
        """Return the examples for the query in `input_variables`, in prompt order."""
        records = self.record_selector.select_records(input_variables)
        return [{key: self._escape_value(value) for key, value in record.items()} for record in records]

    def _validate_braces(self, record: Any) -> None:
        if self.escape_braces is not None or not isinstance(record, Mapping):
            return
        for key, value in record.items():
            if _has_braces(value):
                raise ShotcallerError(
                    f"An example has braces in {key!r} ({value!r:.60}), so `escape_braces` is required: True for "
                    "FewShotPromptTemplate, which formats its examples twice ('jinja2' if that is its "
                    "template_format), or False for a chat template."
                )

    def _escape_value(self, value: Any) -> Any:
        if not self.escape_braces or not _has_braces(value):
            return value
        return str(value).translate(JINJA_ESCAPES if self.escape_braces == "jinja2" else F_STRING_ESCAPES)


def _has_braces(value: Any) -> bool:
    text = str(value)
    return "{" in text or "}" in text
