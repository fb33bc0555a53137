"""The response schema that is derived from `Selection`."""

from dataclasses import fields

from shotcaller import Selection
from shotcaller.serve.schemas import SelectionResult, serialize_selection


def test_response_has_every_selection_field_that_applies_to_requests():
    content = serialize_selection(Selection(error="no prompt"))
    assert {field.name for field in fields(Selection)} - content.keys() == {"records", "gold_likelihood"}
    assert SelectionResult.model_validate(content).model_dump() == content
