"""Parses the body of POST /select and enforces the limits. Every failure is an `HTTPException`."""

import json
import re
from http import HTTPStatus

from fastapi import HTTPException, Request
from pydantic import ValidationError

from shotcaller.config.settings import Settings
from shotcaller.data.formats.json import parse_json
from shotcaller.errors import ShotcallerError, format_flag, summarize_error
from shotcaller.selector import Selector
from shotcaller.serve.options import RETRY_HEADERS, Limits
from shotcaller.serve.schemas import SelectRequest

MAX_PRINTED_NUMBER = 10**18
REQUEST_FIELD_FLAG = re.compile(r"--(shots|order)\b")


async def read_select_request(request: Request, limits: Limits) -> SelectRequest:
    """Read the body of `request`, and validate its syntax and its size against `limits`."""
    body = await _read_body(request, limits)
    try:
        # This is the parser of JSON files, so that a number such as `1.10` gives the same prompt as it does there.
        select_request = SelectRequest.model_validate(parse_json(body.decode("utf-8-sig")))
        _validate_queries(select_request, limits)
    except ValidationError as error:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, _describe_validation_error(error)) from None
    except (ValueError, RecursionError) as error:
        message = f"The body is not JSON in UTF-8 ({summarize_error(error):.200})."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None
    return select_request


def resolve_request_settings(select_request: SelectRequest, selector: Selector, limits: Limits) -> Settings:
    """Return the settings with which `selector` serves `select_request`, after checking its cost against `limits`."""
    status = HTTPStatus.UNPROCESSABLE_CONTENT
    queries = select_request.all_queries
    if len(selector.query_keys) > 1 and any(isinstance(query, str) for query in queries):
        keys = json.dumps(selector.query_keys)
        raise HTTPException(status, f"With this pool a query must be an object with the keys {keys}, not a string.")

    # The limits never reject the server's own number of shots, or one query with the server's own settings.
    requested_shots = select_request.shots or 0
    if requested_shots > selector.settings.shots:
        _enforce_limit(limits, "max_shots", requested_shots, "shots", status)
    try:
        settings = selector.get_call_settings(select_request.shots, select_request.order)
    except ShotcallerError as error:
        # A replica spells settings as flags, but the client wrote these two as fields of the request.
        raise HTTPException(status, REQUEST_FIELD_FLAG.sub(r"`\1`", str(error))) from None
    permutation_count = selector.count_permutations(settings) * len(queries)
    if settings.searches_orders and permutation_count > selector.count_permutations(selector.settings):
        _enforce_limit(limits, "max_orders", permutation_count, "orders to search", status)
    return settings


def validate_queue_capacity(queue_length: int, query_count: int, limits: Limits) -> None:
    """Raise if `query_count` more queries do not fit in a queue of `queue_length`.

    An empty queue accepts any request, because a request larger than the queue could otherwise never be served.
    """
    if queue_length and queue_length + query_count > limits.max_queue:
        message = (
            f"{queue_length:,} queries are waiting, and the limit is {limits.max_queue:,} "
            f"({format_flag('max_queue')}): try again."
        )
        raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message, RETRY_HEADERS)


async def _read_body(request: Request, limits: Limits) -> bytes:
    _enforce_limit(limits, "max_body", int(request.headers.get("content-length", 0)), "bytes")
    body = await request.body()  # the gateway stops reading once this exceeds the limit
    _enforce_limit(limits, "max_body", len(body), "bytes or more")
    return body


def _validate_queries(select_request: SelectRequest, limits: Limits) -> None:
    if (select_request.query is None) == (select_request.queries is None):
        raise HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, "Send either `query` or `queries`.")
    queries = select_request.all_queries
    _enforce_limit(limits, "max_queries", len(queries), "queries")
    texts = [query if isinstance(query, str) else json.dumps(query, ensure_ascii=False) for query in queries]
    _enforce_limit(limits, "max_query_length", max(map(len, texts)), "characters in a query")


def _describe_validation_error(error: ValidationError) -> str:
    first_error = error.errors()[0]
    location = first_error["loc"]
    field_name = str(location[0])[:60] if location else None
    if field_name == "query" or (field_name == "queries" and len(location) > 1):
        return "A query must be a string or an object; send several as a list in `queries`."
    if field_name in SelectRequest.model_fields:
        return f"`{field_name}`: {first_error['msg']}."
    message = f"The body must be an object with some of the keys {json.dumps(list(SelectRequest.model_fields))}"
    return f"{message}, not {field_name!r}." if field_name else f"{message}."


def _enforce_limit(
    limits: Limits, limit_name: str, size: int, unit: str, status: HTTPStatus = HTTPStatus.CONTENT_TOO_LARGE
) -> None:
    limit = getattr(limits, limit_name)
    if size > limit:
        size_text = f"{size:,}" if size < MAX_PRINTED_NUMBER else "too many"
        message = f"The request has {size_text} {unit}, and the limit is {limit:,} ({format_flag(limit_name)})."
        raise HTTPException(status, message)
