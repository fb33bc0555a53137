"""`shotcaller reload`, which makes a running endpoint read its pool again."""

import argparse
import json
import urllib.request
from http import HTTPStatus
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.serve.options import DEFAULT_HOST, DEFAULT_PORT, TOKEN_VARIABLE, is_loopback, read_token

# What reading a response raises if another kind of server sent it.
MALFORMED_RESPONSE_ERRORS = (ValueError, LookupError, TypeError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    default_url = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
    parser.add_argument("--url", default=default_url, help="URL of the endpoint (default: %(default)s)")
    parser.add_argument("--force", action="store_true", help="accept a pool that has lost over half of its rows")


def run_command(arguments: argparse.Namespace) -> None:
    """Reload the endpoint at `arguments.url`."""
    print(reload_pool(arguments.url, force=arguments.force))


def reload_pool(url: str, *, force: bool = False) -> str:
    """Send POST /reload, with `force`, to the endpoint at `url`, and return a description of the result."""
    if not url.startswith(("http://", "https://")):
        raise ShotcallerError("--url must be the URL that `shotcaller serve` printed, including http://.")
    query_string = "?force=true" if force else ""
    request = urllib.request.Request(f"{url.rstrip('/')}/reload{query_string}", method="POST")
    token = read_token()
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with _build_opener(url).open(request) as response:
            return _format_result(json.load(response))
    except HTTPError as error:
        with error:
            raise ShotcallerError(_describe_http_error(url, error)) from None
    except (OSError, *MALFORMED_RESPONSE_ERRORS) as error:
        reason = summarize_error(error)
        raise ShotcallerError(f"No shotcaller endpoint answers at {url} ({reason}): set --url.") from None


def _build_opener(url: str) -> urllib.request.OpenerDirector:
    """Return an opener that uses the environment's proxy only for a remote HTTPS `url`, whose token it cannot read."""
    parts = urlsplit(url)
    uses_proxy = parts.scheme == "https" and not is_loopback(parts.hostname or "")
    return urllib.request.build_opener(urllib.request.ProxyHandler(None if uses_proxy else {}))


def _format_result(result: dict[str, Any]) -> str:
    change = "unchanged" if result["version"] == result["previous"] else f"replacing {result['previous']}"
    return "\n".join([*result["warnings"], f"Version {result['version']} is live, {change}: {result['rows']:,} rows."])


def _describe_http_error(url: str, error: HTTPError) -> str:
    if error.code == HTTPStatus.UNAUTHORIZED:
        return f"{url} requires its token in {TOKEN_VARIABLE}."
    try:
        reason = json.load(error)["error"]
    except MALFORMED_RESPONSE_ERRORS:
        reason = error.reason
    return f"{url} did not reload: {summarize_error(Exception(reason))}."
