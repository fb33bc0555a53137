"""Authorization. The endpoint returns the pool's text, so without a token it accepts only local requests."""

import hmac
import re
from http import HTTPStatus

from fastapi import HTTPException, Request

from shotcaller.serve.options import TOKEN_VARIABLE, hash_token, is_loopback

# The names of the headers that proxies and tunnels add. A request through one comes from loopback, whoever sent it.
PROXY_HEADER_PATTERN = re.compile(r"^via$|forwarded|(real|client|connecting)-ip$|^x-envoy-")


def authorize_request(request: Request, token_hash: bytes | None) -> None:
    """Raise `HTTPException` unless `request` has the token of `token_hash` or, if that is None, is local."""
    if token_hash:
        if not _has_valid_token(request, token_hash):
            message = "Send the header `Authorization: Bearer TOKEN`."
            raise HTTPException(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
    elif not _is_local(request):
        message = f"With no {TOKEN_VARIABLE}, this server accepts only direct loopback requests from its own machine."
        raise HTTPException(HTTPStatus.FORBIDDEN, message)


def _has_valid_token(request: Request, token_hash: bytes) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme.casefold() == "bearer" and hmac.compare_digest(hash_token(token.strip()), token_hash)


def _is_local(request: Request) -> bool:
    # The client's address is checked because a Serve config can listen on any interface. Origin and Host are checked
    # because a web page can make the user's browser send a cross-origin request, or use DNS rebinding.
    if not request.client or not is_loopback(request.client.host):
        return False
    if any(PROXY_HEADER_PATTERN.search(name) for name in request.headers):
        return False
    host = request.headers.get("host", "")
    origin_host = request.headers.get("origin", f"http://{host}").partition("://")[2]
    return origin_host == host and is_loopback(_strip_port(host))


def _strip_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address
        return host[1:].partition("]")[0]
    return host.partition(":")[0]
