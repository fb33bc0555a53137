"""Declares pydantic fields that are at once keywords, command-line flags and keys of a config file."""

import os
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any, Self, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shotcaller.errors import ConfigError, ShotcallerError, format_alternatives, validate_names


@dataclass(frozen=True)
class OptionSpec:
    """The description of one option, from which its flag and its config key are derived."""

    name: str
    value_type: type  # bool, int, float, str, or list for one or more strings
    default: Any
    help: str
    choices: tuple[str, ...] | None
    stage: str | None  # the first stage whose results the option can change


def option(
    default: Any,
    help: str,
    *,
    stage: str | None = None,
    choices: tuple[str, ...] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
) -> Any:
    """Declare a field of an `OptionModel`. `stage` names the first stage whose results the field can change."""
    metadata: dict[str, Any] = {"stage": stage, "choices": choices}
    return Field(default, description=help, ge=minimum, le=maximum, json_schema_extra=metadata)


class OptionModel(BaseModel):
    """An immutable set of options whose constructor raises `ConfigError` for an invalid value."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, **values: Any) -> None:
        specs = get_option_specs(type(self))
        validate_names(values, type(self).model_fields, "There is no setting")
        try:
            super().__init__(**{name: _convert_to_builtin(value) for name, value in values.items()})
        except ValidationError as error:
            raise _translate_error(error, specs, values) from None
        for spec in specs.values():
            self._validate_value(spec, getattr(self, spec.name))
        self.validate_options()

    def validate_options(self) -> None:
        """Raise `ShotcallerError` if the fields, each valid alone, are invalid together."""

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return type(self)(**(dict(self) | changes))

    def to_dict(self) -> dict[str, Any]:
        """Return the value of every option."""
        return {name: getattr(self, name) for name in get_option_specs(type(self))}

    def to_keywords(self) -> dict[str, Any]:
        """Return the options whose values are not their defaults."""
        specs = get_option_specs(type(self))
        return {name: value for name, value in self.to_dict().items() if value != specs[name].default}

    def _validate_value(self, spec: OptionSpec, value: Any) -> None:
        if value is None:
            return
        if spec.choices and value not in spec.choices:
            raise ConfigError(spec.name, f"must be {format_alternatives(spec.choices)}, got {value!r}")
        if spec.value_type is list and not (value and all(value)):
            raise _build_type_error(spec, value)


@cache
def get_option_specs(model: type[OptionModel]) -> dict[str, OptionSpec]:
    """Return the options of `model` by name."""
    specs = {}
    for name, field in model.model_fields.items():
        if field.exclude:
            continue
        metadata = cast(dict[str, Any], field.json_schema_extra)
        value_type = _get_value_type(field.annotation)
        specs[name] = OptionSpec(
            name, value_type, field.default, field.description or "", metadata["choices"], metadata["stage"]
        )
    return specs


def pop_options[Model: OptionModel](model: type[Model], keywords: dict[str, Any]) -> Model:
    """Remove the options of `model` from `keywords`, and return the instance that they describe."""
    values = {name: keywords.pop(name) for name in get_option_specs(model) if name in keywords}
    return model(**{name: value for name, value in values.items() if value is not None})


def _get_value_type(annotation: Any) -> type:
    member_types = [get_origin(member) or member for member in get_args(annotation) or [annotation]]
    return list if list in member_types else member_types[0]


def _convert_to_builtin(value: Any) -> Any:
    """Convert paths, tuples and NumPy numbers, which strict validation would reject."""
    match value:
        case None | bool() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case tuple():
            return list(value)
        case Integral():
            return int(value)
        case Real():
            return float(value)
    return value


def _translate_error(error: ValidationError, specs: dict[str, OptionSpec], values: dict[str, Any]) -> ShotcallerError:
    detail = error.errors()[0]
    context = detail.get("ctx", {})
    if isinstance(context.get("error"), ShotcallerError):
        return context["error"]
    name = str(detail["loc"][0])
    value = values[name]
    match detail["type"]:
        case "greater_than_equal":
            return ConfigError(name, f"must be at least {context['ge']:g}, got {value}")
        case "less_than_equal":
            return ConfigError(name, f"must be at most {context['le']:,}, got {value}")
        case "finite_number":
            return ConfigError(name, f"must be a finite number, got {value}")
    return _build_type_error(specs[name], value)


def _build_type_error(spec: OptionSpec, value: Any) -> ConfigError:
    if spec.value_type is list:
        return ConfigError(spec.name, f"takes one or more non-empty strings, got {value!r:.200}")
    return ConfigError(spec.name, f"takes a value of type {spec.value_type.__name__}, got {value!r:.200}")
