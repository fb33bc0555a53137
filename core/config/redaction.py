"""Keeps the secrets in `extra_body` out of everything that is stored or shown."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

REDACTED_PREFIX = "<redacted "
# A credential can have any name, so the strings of a field are secret unless the field is known to control generation.
PUBLIC_FIELDS = frozenset(
    {
        *("model", "stop", "reasoning", "reasoning_effort", "thinking", "verbosity", "service_tier", "modalities"),
        *("response_format", "structured_outputs", "guided_choice", "guided_grammar", "guided_json", "guided_regex"),
        *("grammar", "json_schema", "tool_choice", "chat_template_kwargs"),
    }
)


def redact_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with a hash in place of each field of its `extra_body` that may hold a secret.

    Values without such a field, and values that are already redacted, are returned unchanged.
    """
    body = _parse_body(values.get("extra_body"))
    hashes = {name: _hash_secret(json.dumps(value, sort_keys=True)) for name, value in _get_secret_fields(body).items()}
    if not hashes:
        return dict(values)
    return {**values, "extra_body": json.dumps(body | hashes)}


def list_secrets(extra_body: str | None) -> list[str]:
    """Return the strings in `extra_body` that may be secrets."""
    return list(_iter_strings(_get_secret_fields(_parse_body(extra_body))))


def list_redacted_fields(extra_body: str | None) -> list[str]:
    """Return the names of the fields of `extra_body` whose values `redact_settings` has replaced."""
    return [name for name, value in _parse_body(extra_body).items() if _is_redacted(value)]


def _parse_body(extra_body: str | None) -> dict[str, Any]:
    return json.loads(extra_body or "{}")


def _get_secret_fields(body: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in body.items()
        if name not in PUBLIC_FIELDS and any(_iter_strings(value)) and not _is_redacted(value)
    }


def _is_redacted(value: object) -> bool:
    return isinstance(value, str) and value.startswith(REDACTED_PREFIX)


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


@cache
def _hash_secret(text: str) -> str:
    """Return the stored form of `text`. The hash is slow, because a secret may be a short password."""
    digest = hashlib.scrypt(text.encode(), salt=b"shotcaller extra_body", n=2**14, r=8, p=1, dklen=8)
    return f"{REDACTED_PREFIX}{digest.hex()}>"
