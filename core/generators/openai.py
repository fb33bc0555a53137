"""Generation on an OpenAI-compatible server."""

import json
import os
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any

from shotcaller.config.redaction import list_secrets
from shotcaller.errors import ShotcallerError, format_option, summarize_error
from shotcaller.generators.base import Completion, Failure, Outcome, SamplingParams
from shotcaller.generators.openai_response import IncompleteResponseError, parse_response
from shotcaller.hashing import derive_seed

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.pipeline.selection import Selection

MAX_STOP_COUNT = 4  # OpenAI's limit
MAX_CONSECUTIVE_FAILURES = 32  # after these the server counts as down, and the other rows are left for a rerun
MIN_SYSTEMIC_FAILURES = 4  # consecutive failures that point to the account or the settings, and not to their rows
FATAL_STATUS_CODES = (401, 402, 404, 405)  # these reject the key, the model or the URL, and so every request
RETRYABLE_STATUS_CODES = (403, 408, 409, 429)  # and 500 and above; some gateways return 403 when they throttle
MAX_QUOTE_LENGTH = 300
MIN_SECRET_LENGTH = 4  # masking a shorter string of `extra_body` would garble every message


class OpenAIGenerator:
    """Sends prompts to the server that `config` names. It connects on the first call of `generate`."""

    def __init__(self, config: ResolvedConfig) -> None:
        assert config.generator_spec is not None
        config.settings.validate_not_redacted()
        self._spec = config.generator_spec
        self._settings = config.settings
        self._max_new_tokens = config.max_new_tokens
        self._extra_body = json.loads(config.settings.extra_body or "{}")

    @property
    def endpoint_path(self) -> str:
        """The path of the endpoint, relative to the base URL."""
        return "/chat/completions" if self._spec.uses_chat else "/completions"

    @property
    def output_token_limit(self) -> int:
        """The most output tokens that a request allows, or 0 if `extra_body` removes the limit."""
        body = {"max_tokens": self._max_new_tokens} | self._extra_body
        for name in ("max_completion_tokens", "max_tokens"):
            if isinstance(body.get(name), int):
                return body[name]
        return 0

    def build_request_body(self, request: Selection, params: SamplingParams) -> dict[str, Any]:
        """Return the JSON body for `request`. Fields that `extra_body` sets to null are omitted."""
        body: dict[str, Any] = {"model": self._spec.name}
        if self._spec.uses_chat:
            # No stop strings are sent: a turn ends by itself, and they could match inside the model's reasoning.
            body["messages"] = request.messages
        else:
            body["prompt"] = request.prompt
            # The server would match a whitespace stop string before the reply's first text.
            stops = [stop for stop in params.stops if not stop.isspace()]
            body["stop"] = stops[:MAX_STOP_COUNT] or None
        body["max_tokens"] = params.max_new_tokens
        body["temperature"] = params.temperature
        if params.temperature:
            body["seed"] = derive_seed(params.seed, request.prompt) % 2**31
        body.update(self._extra_body)
        return {name: value for name, value in body.items() if value is not None}

    def generate(self, requests: Sequence[Selection], params: SamplingParams) -> Iterator[tuple[int, Outcome]]:
        """Yield the index and the outcome of each of `requests`, with up to `concurrency` of them in flight.

        A failure is held back until a request succeeds, since only that shows whether the server itself has failed.
        Raise `ShotcallerError` if the server rejects the key, the model or the URL, after yielding the completions of
        the requests in flight, which are paid for.
        """
        client = self._client
        monitor = _FailureMonitor()

        def send_request(index: int) -> tuple[int, Outcome | None]:
            if monitor.fatal_error:
                return index, None
            if monitor.outage:
                return index, monitor.outage
            try:
                return index, self._send_request(client, requests[index], params)
            except ShotcallerError as error:
                monitor.fatal_error = monitor.fatal_error or error
                return index, None

        # The order is random, so that adjacent invalid rows are not mistaken for an outage.
        indices = random.sample(range(len(requests)), len(requests))
        thread_count = max(1, min(self._settings.concurrency, len(requests)))
        # Unlike those of a ThreadPoolExecutor, these threads do not delay the exit of the process.
        with ThreadPool(thread_count) as thread_pool:
            for index, outcome in thread_pool.imap_unordered(send_request, indices):
                if isinstance(outcome, Failure):
                    monitor.add_failure(index, outcome)
                elif isinstance(outcome, Completion):
                    yield index, outcome
                    if not monitor.outage:
                        yield from monitor.pop_failures()
        if monitor.fatal_error:
            raise monitor.fatal_error
        yield from monitor.pop_failures()

    @cached_property
    def _client(self) -> Any:
        from openai import OpenAI

        self._settings.validate_server_confirmed()
        api_key = _get_api_key() or "none"  # a self-hosted server may need no key, but the client does
        if not (api_key.isascii() and api_key.isprintable()):
            raise ShotcallerError("OPENAI_API_KEY contains characters that are invalid in a header: set it again.")
        return OpenAI(
            api_key=api_key,
            base_url=self._spec.base_url,
            max_retries=self._settings.retries,
            timeout=self._settings.timeout,
        )

    def _send_request(self, client: Any, request: Selection, params: SamplingParams) -> Outcome:
        import openai

        extra_body = self._settings.extra_body
        try:
            response = client.post(self.endpoint_path, cast_to=object, body=self.build_request_body(request, params))
        except openai.APIStatusError as error:
            return _convert_status_error(error.status_code, error.body, extra_body)
        except (openai.APIError, ValueError) as error:
            cause = _format_quote(error.__cause__ or error, extra_body)
            return Failure(f"the server cannot be reached ({cause})", is_retryable=True)
        try:
            return parse_response(response, params, is_chat=self._spec.uses_chat)
        except IncompleteResponseError as error:
            return Failure(_format_quote(error, extra_body), is_retryable=True)
        except LookupError, TypeError, AttributeError, ValueError:
            quote = _format_quote(response, extra_body)
            return Failure(f"the server's reply is not a completion ({quote})", is_retryable=True)


class _FailureMonitor:
    """Tracks the failures of one `generate` call, to tell failed rows from a failed server."""

    def __init__(self) -> None:
        self.fatal_error: ShotcallerError | None = None
        self.outage: Failure | None = None  # the outcome of every request that is no longer sent
        self._consecutive_failures: list[tuple[int, Failure]] = []

    def add_failure(self, index: int, failure: Failure) -> None:
        """Hold back the `failure` of the request at `index`."""
        self._consecutive_failures.append((index, failure))
        if len(self._consecutive_failures) == MAX_CONSECUTIVE_FAILURES:
            self.outage = failure

    def pop_failures(self) -> list[tuple[int, Failure]]:
        """Remove and return the consecutive failures. If there are many, all of them are retryable."""
        failures = self._consecutive_failures
        self._consecutive_failures = []
        if len(failures) < MIN_SYSTEMIC_FAILURES:
            return failures
        return [(index, Failure(failure.reason, is_retryable=True)) for index, failure in failures]


def _convert_status_error(status_code: int, body: object, extra_body: str | None) -> Failure:
    """Return the failure for an HTTP error, or raise `ShotcallerError` if every request would get the same one."""
    message = body.get("message", body) if isinstance(body, dict) else body
    reason = f"the server answered {status_code} ({_format_quote(message, extra_body)})"
    if status_code in FATAL_STATUS_CODES:
        options = f"{format_option('generator')} and {format_option('base_url')}"
        raise ShotcallerError(f"Check OPENAI_API_KEY, {options}: {reason}.") from None
    return Failure(reason, is_retryable=status_code in RETRYABLE_STATUS_CODES or status_code >= 500)


def _get_api_key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()


def _format_quote(value: object, extra_body: str | None) -> str:
    """Return the first line of `value`, without the API key and the secrets of `extra_body`, which servers may echo."""
    text = str(value)
    if api_key := _get_api_key():
        text = text.replace(api_key, "[the key]")
    secrets = [secret for secret in list_secrets(extra_body) if len(secret) >= MIN_SECRET_LENGTH]
    for secret in sorted(secrets, key=len, reverse=True):
        for spelling in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]):
            text = text.replace(spelling, "[redacted]")
    return summarize_error(Exception(text))[:MAX_QUOTE_LENGTH]
