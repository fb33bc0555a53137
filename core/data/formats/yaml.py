"""Reads the YAML files that users write: tasks, configs and recipes."""

import io
import reprlib
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from shotcaller.data.formats.text import SourceFile
from shotcaller.errors import ShotcallerError, summarize_error

MAX_FILE_BYTES = 2_000_000
MULTILINE_KEYS = ("format", "separator", "stop")
NULL_WORDS = ("", "~", "null", "Null", "NULL")
LABELS_KEY = "names"
BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False}
TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number"}


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the file `path`, with every scalar as a string, and without the entries that are null.

    YAML's own typing would turn the label `no` into False and `007` into 7. `convert_value` applies the intended type.
    Among the labels under `LABELS_KEY`, `null` is text too.
    """
    import yaml

    try:
        document = _parse_yaml(_read_text(path), path)
    except ShotcallerError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ShotcallerError(f"{path} cannot be read: {summarize_error(error)}.") from None
    except yaml.YAMLError as error:
        raise ShotcallerError(_describe_syntax_error(error, path)) from None
    if not isinstance(document, dict):
        raise ShotcallerError(f"{path} must hold `key: value` lines.")
    _validate_newline_escapes(document, path)
    return document


def convert_value(value: Any, expected_type: type, description: str) -> Any:
    """Convert a `value` from `read_yaml` to `expected_type`. `description` names the value in an error message.

    If `expected_type` is `list`, the result is a list of strings, or one string if `value` is not a list.
    """
    if expected_type is list and isinstance(value, list):
        return [convert_value(item, str, description) for item in value]
    if isinstance(value, str):
        with suppress(ValueError, KeyError):
            if expected_type is bool:
                return BOOLEAN_WORDS[value.casefold()]
            return value if expected_type is list else expected_type(value)
    expected = TYPE_DESCRIPTIONS.get(expected_type, "text")
    hint = " (text that begins with a brace needs quotes)" if isinstance(value, dict) else ""
    raise ShotcallerError(f"{description} must be {expected}, not {reprlib.repr(value):.80}{hint}.")


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return "".join(SourceFile(str(path), partial(io.BytesIO, content)).iter_lines())


def _parse_yaml(text: str, path: Path) -> Any:
    import yaml

    class TextLoader(yaml.BaseLoader):
        is_in_labels = False

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping: dict[Any, Any] = {}
            for key_node, value_node in node.value:
                was_in_labels = self.is_in_labels
                self.is_in_labels = was_in_labels or key_node.value == LABELS_KEY
                entry = super().construct_mapping(yaml.MappingNode(node.tag, [(key_node, value_node)]), deep)
                self.is_in_labels = was_in_labels
                if not self.is_null(value_node):
                    mapping |= entry
            for key, count in Counter(key_node.value for key_node, _ in node.value).items():
                if count > 1:
                    raise ShotcallerError(f"{path} gives {key!r} twice.")
            return mapping

        def construct_sequence(self, node: Any, deep: bool = False) -> Any:
            return [self.construct_object(item, deep) for item in node.value if not self.is_null(item)]

        def is_null(self, node: Any) -> bool:
            is_plain_scalar = isinstance(node, yaml.ScalarNode) and not node.style
            return is_plain_scalar and node.value in NULL_WORDS and not self.is_in_labels

    return yaml.load(text, TextLoader)


def _describe_syntax_error(error: Exception, path: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    position = f" on line {mark.line + 1}" if mark else ""
    reason = getattr(error, "problem", None) or summarize_error(error)
    if "unhashable" in reason or "mapping" in reason:
        reason += ", so put a text that holds a brace or a colon in quotes"
    return f"{path} is not valid YAML{position}: {reason}."


def _validate_newline_escapes(document: dict[str, Any], path: Path) -> None:
    """Reject a newline escape that YAML left as two characters because it is not in double quotes."""
    for key in MULTILINE_KEYS:
        value = document.get(key)
        texts = value if isinstance(value, list) else [value]
        if any(isinstance(text, str) and "\\n" in text and "\n" not in text for text in texts):
            raise ShotcallerError(f"`{key}` in {path} holds \\n, which is a newline only in double quotes: add them.")
