"""The endpoint's own options, which are flags of `shotcaller serve` and `args` of a Serve config, and its token."""

import hashlib
import ipaddress
import os
from functools import lru_cache

from shotcaller.config.fields import OptionModel, option
from shotcaller.errors import ShotcallerError

TOKEN_VARIABLE = "SHOTCALLER_TOKEN"
MIN_TOKEN_LENGTH = 16
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
RETRY_HEADERS = {"Retry-After": "1"}  # of a response with status 429


class Limits(OptionModel):
    """The limits that the endpoint enforces on requests."""

    max_body: int = option(2**22, "maximum bytes in a request", minimum=1)
    body_timeout: int = option(30, "maximum seconds in which a client must send the body of a request", minimum=1)
    max_query_length: int = option(100_000, "maximum characters in a query", minimum=1)
    max_queries: int = option(256, "maximum queries in a request", minimum=1)
    max_shots: int = option(32, "maximum `shots` of a request, if that is more than --shots", minimum=0)
    max_orders: int = option(2048, "maximum orders that the queries of one request may search in total", minimum=1)
    max_queue: int = option(256, "maximum queries in the queue of a replica", minimum=1)


class ServerOptions(Limits):
    """The options of `shotcaller serve`: the limits, and those that a Serve config sets outside its `args`."""

    host: str = option(DEFAULT_HOST, f"address to listen on; any but loopback needs a token in {TOKEN_VARIABLE}")
    port: int = option(DEFAULT_PORT, "port to listen on; 0 chooses a free port", minimum=0)
    replicas: int = option(1, "number of copies of the model", minimum=1)


@lru_cache
def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback


def read_token() -> str | None:
    """Return the bearer token from the environment, or None if there is none."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        return None
    if len(token) < MIN_TOKEN_LENGTH or not token.isascii() or not token.isprintable():
        raise ShotcallerError(
            f"{TOKEN_VARIABLE} must be at least {MIN_TOKEN_LENGTH} ASCII characters: try `openssl rand -hex 16`."
        )
    return token


def hash_token(token: str) -> bytes:
    """Return the hash of `token`. Replicas receive only this, because Ray stores their constructor arguments."""
    return hashlib.sha256(token.encode()).digest()


def read_token_hash() -> bytes | None:
    """Return the hash of the bearer token from the environment, or None if there is none."""
    token = read_token()
    return hash_token(token) if token else None
