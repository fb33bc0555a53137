"""Complete HTTP requests and responses, which the gateway and a replica exchange in one call."""

import logging
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Message

# The keys of an ASGI scope that the routes read. The others may refer to objects that cannot be pickled.
FORWARDED_SCOPE_KEYS = ("type", "method", "scheme", "root_path", "path", "query_string", "headers", "client", "server")

# Serve writes the parent of this logger to the replica's log file.
replica_logger = logging.getLogger("ray.serve.shotcaller")


class HttpRequest(NamedTuple):
    """A request with its ASGI `scope` and its whole `body`."""

    scope: dict[str, Any]
    body: bytes


class HttpResponse(NamedTuple):
    """A response with its whole `body`."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


async def call_asgi_app(app: ASGIApp, request: HttpRequest) -> HttpResponse:
    """Return the response of the FastAPI application `app` to `request`."""
    messages: list[Message] = []

    async def receive() -> Message:
        return {"type": "http.request", "body": request.body}

    async def send(message: Message) -> None:
        messages.append(message)

    # FastAPI raises an exception again after its handler has logged it and sent the response.
    with suppress(Exception):
        await app(request.scope, receive, send)
    start_message, *body_messages = messages
    body = b"".join(message["body"] for message in body_messages)
    return HttpResponse(start_message["status"], start_message["headers"], body)
