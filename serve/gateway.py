"""The HTTP front end. It receives each request completely, and only then passes it to a replica.

A client that stalls therefore occupies no replica, and a request can be sent again if its replica dies.
"""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from shotcaller.errors import format_flag
from shotcaller.serve.auth import authorize_request
from shotcaller.serve.messages import FORWARDED_SCOPE_KEYS, HttpRequest, HttpResponse
from shotcaller.serve.options import Limits

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that disconnected; no client receives it


class Gateway:
    """Forwards requests to `send_request`, which returns a replica's response or raises `HTTPException`."""

    def __init__(
        self, send_request: Callable[[HttpRequest], Awaitable[HttpResponse]], limits: Limits, token_hash: bytes | None
    ) -> None:
        self._send_request = send_request
        self._limits = limits
        self._token_hash = token_hash

    async def forward_request(self, request: Request) -> Response:
        """Return a replica's response to `request`, or the reason why there is none."""
        scope = {key: request.scope.get(key) for key in FORWARDED_SCOPE_KEYS}
        try:
            body = await self._read_body(request)
            replica_response = await self._send_until_disconnect(request, HttpRequest(scope, body))
        except HTTPException as error:
            return JSONResponse({"error": error.detail}, int(error.status_code), error.headers)
        except ClientDisconnect:
            return Response(status_code=CLIENT_CLOSED_REQUEST)
        response = Response(replica_response.body, replica_response.status)
        response.raw_headers = replica_response.headers
        return response

    async def _read_body(self, request: Request) -> bytes:
        """Return the body of `request`, or only as much of it as a replica needs in order to reject it."""
        try:
            authorize_request(request, self._token_hash)
        except HTTPException:
            return b""
        if int(request.headers.get("content-length", 0)) > self._limits.max_body:
            return b""
        body = bytearray()
        try:
            async with asyncio.timeout(self._limits.body_timeout):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._limits.max_body:
                        break
        except TimeoutError:
            message = f"The body did not arrive within {self._limits.body_timeout} s ({format_flag('body_timeout')})."
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message, {"Connection": "close"}) from None
        return bytes(body)

    async def _send_until_disconnect(self, request: Request, forwarded_request: HttpRequest) -> HttpResponse:
        """Send `forwarded_request`, and cancel it if the client of `request` disconnects, which frees the queue."""
        response_task = asyncio.ensure_future(self._send_request(forwarded_request))
        disconnect_task = asyncio.create_task(_wait_for_disconnect(request))
        try:
            await asyncio.wait([response_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            if not response_task.done():
                raise ClientDisconnect
            return response_task.result()
        finally:
            response_task.cancel()
            disconnect_task.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
