"""Jinja templates over the columns of a record. A *field* is either a column path or such a template."""

import string
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from shotcaller.data.cells import MISSING, format_value, get_value
from shotcaller.data.chats import CHAT_FILTERS
from shotcaller.errors import InvalidRowError, ShotcallerError, summarize_error

if TYPE_CHECKING:
    from jinja2 import Template, nodes

RECORD_VARIABLE = "row"  # the whole record, for columns whose names are not identifiers


class _CompiledTemplate(NamedTuple):
    template: Template
    variables: list[str]
    paths: list[str]


def is_template(field: str) -> bool:
    """Return whether `field` is a template and not a column path."""
    return "{{" in field or "{%" in field


def get_field_columns(field: str) -> list[str]:
    """Return the columns that `field` reads."""
    if not is_template(field):
        return [field]
    return [name for name in _compile_template(field).variables if name != RECORD_VARIABLE]


def get_field_paths(field: str) -> set[str]:
    """Return the case-folded paths that `field` reads, such as `qa.question`. The whole record has the empty path."""
    paths = _compile_template(field).paths if is_template(field) else [field]
    return {path.casefold() for path in paths}


def render_template(source: str, record: Any) -> str:
    """Render the template `source` with the columns of `record`. Raise `InvalidRowError` if that fails."""
    compiled = _compile_template(source)
    variables = {RECORD_VARIABLE: record}
    for name in compiled.variables:
        value = get_value(record, name)
        if value is not MISSING:
            variables[name] = value
    try:
        return compiled.template.render(variables)
    except InvalidRowError:
        raise
    except Exception as error:  # a template is the user's code, so it can raise anything
        raise InvalidRowError(f"the task's template fails on it ({summarize_error(error)})") from None


@cache
def _compile_template(source: str) -> _CompiledTemplate:
    """Compile `source` in a sandbox. Cells are passed to it as values, and are never compiled themselves."""
    from jinja2 import StrictUndefined, TemplateError, meta, sandbox

    environment = sandbox.ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_format_required_value)
    environment.filters.update(CHAT_FILTERS, lettered=_format_lettered_options)
    try:
        template = environment.from_string(source)
        tree = environment.parse(source)
    except TemplateError as error:
        raise ShotcallerError(f"The template {source!r:.80} is not valid: {summarize_error(error)}.") from None
    paths = [".".join(keys[1:] if keys[0] == RECORD_VARIABLE else keys) for keys in _collect_paths(tree)]
    return _CompiledTemplate(template, sorted(meta.find_undeclared_variables(tree)), paths)


def _collect_paths(node: nodes.Node) -> list[list[str]]:
    """Return the keys of each chain of lookups, such as `a.b[0]`, in the syntax tree `node`."""
    from jinja2 import nodes

    if isinstance(node, nodes.Name):
        return [[node.name]]
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        # The attribute is a method, not a column.
        operands = [node.node.node, *node.args]
        return [path for operand in operands for path in _collect_paths(operand)]
    paths = [path for child in node.iter_child_nodes() for path in _collect_paths(child)]
    subscript = getattr(node, "arg", None)
    key = getattr(node, "attr", None) or getattr(subscript, "value", None)
    if key is not None and len(paths) == 1:
        return [[*paths[0], str(key)]]
    return paths


def _format_required_value(value: Any) -> str:
    text = format_value(value)
    if text is None:
        raise InvalidRowError("a value that the task's template shows is null")
    return text


def _format_lettered_options(options: Iterable[Any], separator: str = "\n") -> str:
    """Label `options` (A), (B) and so on, and join them with `separator`."""
    if isinstance(options, str):
        raise InvalidRowError("its options are one text, not a list")
    return separator.join(
        f"({string.ascii_uppercase[index]}) {_format_required_value(option).strip()}"
        for index, option in enumerate(options)
    )
