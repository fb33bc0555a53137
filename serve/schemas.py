"""The bodies of requests and responses, from which the OpenAPI document is generated."""

from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from shotcaller.orders.permutations import ORDERS
from shotcaller.pipeline.selection import Selection

Query = str | dict[str, Any]


class SelectRequest(BaseModel):
    """A request for selections, with either `query` or `queries`."""

    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"query": "Where is my card?", "shots": 2}]}
    )

    query: Query | None = Field(None, description="A string, or an object if the pool has groups or several inputs")
    queries: list[Query] | None = Field(None, min_length=1, description="A list of queries")
    shots: int | None = Field(None, ge=0, strict=False, description="Overrides the server's number of demonstrations")
    order: Literal[*ORDERS] | None = Field(None, description="Overrides the server's order")  # type: ignore[valid-type]
    explain: bool = Field(False, description="Also return the orders that were searched")

    @property
    def all_queries(self) -> list[Any]:
        """The queries, from whichever of `query` and `queries` is set."""
        return self.queries or [self.query]


class Demonstration(BaseModel):
    """The text of one example."""

    input: str
    output: str


class Message(BaseModel):
    """One chat message."""

    role: str
    content: str
    tool_calls: list[dict[str, Any]] = Field([], description="Only if the answer is a tool call; in OpenAI's format")
    tool_call_id: str = Field("", description="Only in the placeholder result that follows a tool call")


class SearchedOrder(BaseModel):
    """One order that the search scored."""

    demo_ids: list[int | str]
    cost: float = Field(description="The entropy, or the cost under another criterion; the lowest wins")


# The attributes of `Selection` that a response contains, with their descriptions.
SELECTION_FIELDS = {
    "demo_ids": "The ids of the demonstrations, in prompt order",
    "scores": "Their retrieval scores, in the same order",
    "demonstrations": "Their text, in the same order",
    "entropy": "In nats; null unless a search computed it",
    "prompt": "The complete prompt",
    "messages": "The prompt as chat messages",
    "token_ids": "The tokens that the search scored",
    "orders": "With `explain`, the orders that were searched, best first",
    "dropped_ids": "The demonstrations that were dropped to fit the context",
    "copies": "The number of copies of the query that were excluded from its prompt",
    "label": "With --labels, the most probable answer",
    "label_probability": "With --labels, the probability of that answer",
    "error": "Why this query has no prompt; null if it has one",
}


def _build_selection_model() -> type[BaseModel]:
    # `Selection` declares the nested objects as plain dictionaries.
    nested_types = {"demonstrations": list[Demonstration], "messages": list[Message], "orders": list[SearchedOrder]}
    field_types = get_type_hints(Selection) | nested_types
    fields: dict[str, Any] = {
        name: (field_types[name], Field(description=description)) for name, description in SELECTION_FIELDS.items()
    }
    return create_model("SelectionResult", __doc__="The demonstrations and the prompt of one query.", **fields)


SelectionResult: Any = _build_selection_model()


def serialize_selection(selection: Selection) -> dict[str, Any]:
    """Return `selection` as the JSON object that `SelectionResult` describes."""
    return {name: getattr(selection, name) for name in SELECTION_FIELDS}


class VersionedResponse(BaseModel):
    """A response that identifies the version that produced it."""

    version: str = Field(description="A hash of the pool, the model and the settings")


class SelectResponse(SelectionResult, VersionedResponse):
    """The response to `query`."""


class BatchSelectResponse(VersionedResponse):
    """The response to `queries`."""

    results: list[SelectionResult] = Field(description="One result for each query, in order")


class StatusResponse(VersionedResponse):
    """The version that the replica serves."""

    rows: int = Field(description="The number of usable rows in the pool")


class ReloadResponse(StatusResponse):
    """The version that every replica now serves."""

    previous: str = Field(description="The version before the reload")
    warnings: list[str] = Field(description="Descriptions of the rows that were skipped")


class SettingsResponse(StatusResponse):
    """The settings that apply unless a request overrides them."""

    model: str
    select: str
    order: str
    criterion: str
    shots: int
    query_keys: list[str] = Field(description="The keys that a query needs; with one key, a query may be a string")
    limits: dict[str, int]


class ErrorResponse(BaseModel):
    """The body of any response whose status is not 200."""

    error: str = Field(description="One sentence")
