"""The exceptions that users see, and the spelling of option names in their messages."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_NO_VALUE = object()
_uses_flag_names = False


class ShotcallerError(ValueError):
    """An error that the user can correct. The command line prints its message without a traceback."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class ConfigError(ShotcallerError):
    """An invalid value of the setting `field`. `message` completes a sentence that starts with the setting's name."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return f"{format_option(self.field)} {self.message}."


class DamagedFileError(ShotcallerError):
    """A stored file does not have the content that was written to it."""


class InvalidRowError(Exception):
    """An invalid record. It fails its own row and no other."""


@contextmanager
def use_flag_names(enabled: bool = True) -> Iterator[None]:
    """Make `format_option` return command-line flags, in all threads, if `enabled` is true."""
    global _uses_flag_names
    previous = _uses_flag_names
    _uses_flag_names = enabled
    try:
        yield
    finally:
        _uses_flag_names = previous


def is_using_flag_names() -> bool:
    """Return whether the caller is the command line."""
    return _uses_flag_names


def format_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Spell the setting `name`, and its `value` if one is given, as the caller would write them.

    The command line gets `--max-new-tokens 8`, `--chat` and `--no-chat`. Python gets `max_new_tokens=8`, `chat=True`
    and `chat=False`, in backticks.
    """
    if not _uses_flag_names:
        return f"`{name}`" if value is _NO_VALUE else f"`{name}={value!r}`"
    if value is _NO_VALUE or value is True:
        return format_flag(name)
    if value is False:
        return format_flag(f"no_{name}")
    return f"{format_flag(name)} {value}"


def format_alternatives(names: Iterable[str]) -> str:
    """Join `names` as "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def escape_control_characters(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret, other than tabs and newlines."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, for quoting inside another message."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {summarize_error(error)}"


def validate_names(names: Iterable[str], known_names: Collection[str], message_prefix: str) -> None:
    """Raise `ShotcallerError` for the first of `names` that is not in `known_names`, and suggest the nearest one."""
    for name in names:
        if name not in known_names:
            if not known_names:
                raise ShotcallerError(f"{message_prefix} {name!r}.")
            names_by_casefold = {known_name.casefold(): known_name for known_name in known_names}
            (closest,) = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=0)
            nearest = names_by_casefold[closest]
            raise ShotcallerError(f"{message_prefix} {name!r}; the nearest is {nearest!r}.")
