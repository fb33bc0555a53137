"""The result of selecting for one query."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass(frozen=True)
class Selection:
    """One query's prompt and its demonstrations. If the query failed, `error` says why and `prompt` is None."""

    demo_ids: list[int | str] = field(default_factory=list)  # in prompt order
    scores: list[float] = field(default_factory=list)  # the retriever's, in prompt order
    entropy: float | None = None  # of the first answer token, if an order search computed it
    prompt: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list, repr=False)  # what a search scored and generation receives
    demonstrations: list[dict[str, str]] = field(default_factory=list, repr=False)  # `input` and `output` as shown
    orders: list[dict[str, Any]] = field(default_factory=list, repr=False)  # with `explain`: those searched, best first
    dropped_ids: list[int | str] = field(default_factory=list)  # omitted to fit the context
    copies: int = 0  # the number of copies of the query in the pool, which its prompt never shows
    label: str | None = None  # with `labels`: the most likely answer after this prompt
    label_probability: float | None = None
    gold_likelihood: float | None = None  # with `likelihood`, in a job whose queries have answers
    error: str | None = None
    records: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)  # the user's own rows

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Create a selection from the stored row `record`, ignoring its other columns."""
        names = [attribute.name for attribute in fields(cls)]
        values = {name: record[name] for name in names if record.get(name) is not None}
        # Parquet gives every message the fields of a tool call, and a server rejects them if they are null.
        values["messages"] = [
            {key: value for key, value in message.items() if value is not None}
            for message in values.get("messages", ())
        ]
        return cls(**values)

    def to_record(self) -> dict[str, Any]:
        """Return the attributes as a dict, without copying their values."""
        return dict(vars(self))
