"""The built-in graders by name, and the creation of a grader from a setting."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shotcaller.errors import ConfigError, format_option, validate_names
from shotcaller.graders.answer_format import AnswerFormat
from shotcaller.graders.base import Grader
from shotcaller.graders.builtin import BuiltinGrader
from shotcaller.graders.choice import ChoiceFormat
from shotcaller.graders.custom import CustomGrader
from shotcaller.graders.finqa import FinqaFormat
from shotcaller.graders.json import JsonFormat
from shotcaller.graders.label import LabelFormat
from shotcaller.graders.math import MathFormat
from shotcaller.graders.number import NumberFormat
from shotcaller.graders.rating import RatingFormat
from shotcaller.graders.text import TextFormat
from shotcaller.plugins import Plugin

ANSWER_FORMATS: dict[str, AnswerFormat] = {
    "text": TextFormat(),
    "label": LabelFormat(),
    "json": JsonFormat(),
    "number": NumberFormat(),
    "rating": RatingFormat(),
    "finqa": FinqaFormat(),
    "choice": ChoiceFormat(),
    "math": MathFormat(),
}


def create_grader(source: str | Plugin | Callable[..., Any] | Grader, base_directory: Path = Path()) -> Grader:
    """Create the grader for `source`: a built-in name, `FILE.py:NAME`, `module:NAME`, a function or a plugin.

    A relative path starts at `base_directory`.
    """
    if isinstance(source, Grader):
        return source
    if isinstance(source, str) and ":" not in source:
        message_prefix = f"{format_option('grader')} takes FILE.py:FUNCTION or a name, and there is no built-in"
        validate_names([source], ANSWER_FORMATS, message_prefix)
        return BuiltinGrader(source, ANSWER_FORMATS[source])
    if not isinstance(source, str | Plugin) and not callable(source):
        raise ConfigError("grader", f"must be a name, FILE.py:FUNCTION or a function, got {source!r:.80}")
    return CustomGrader.from_plugin(Plugin.from_value("grader", source, base_directory))
