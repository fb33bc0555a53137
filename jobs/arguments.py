"""Converts option models to command-line flags, and parsed flags back to settings."""

import argparse
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shotcaller.config.fields import OptionModel, OptionSpec, get_option_specs
from shotcaller.config.files import merge_config_file
from shotcaller.config.settings import Settings
from shotcaller.errors import format_flag

JOB_ONLY_SETTINGS = ("limit", "workers", "batch_size", "wait", "executor")

type ListOption = tuple[Callable[[str], Any], str]
"""The function that parses a flag's comma-separated values, and the text to append to its help."""


def parse_integer_list(text: str) -> list[int]:
    """Return the distinct comma-separated integers in `text`."""
    try:
        return list(dict.fromkeys(int(item) for item in text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers separated by commas, got {text!r}") from None


def parse_name_list(text: str) -> list[str]:
    """Return the distinct comma-separated names in `text`."""
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--pool` and `--config` to `parser`."""
    parser.add_argument("--pool", required=True, help="demonstrations: a file, a directory, a glob or hf://")
    parser.add_argument("--config", help="YAML file of settings, which flags override")


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--out` to `parser`."""
    parser.add_argument("--out", required=True, help="directory for the results: a path or s3://")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--pool`, `--config`, `--queries` and `--out` to `parser`."""
    add_pool_arguments(parser)
    parser.add_argument("--queries", required=True, help="queries, with the pool's columns")
    add_output_argument(parser)


def add_option_flags(
    parser: argparse.ArgumentParser,
    model: type[OptionModel],
    *,
    include: Collection[str] | None = None,
    exclude: Collection[str] = (),
    list_options: Mapping[str, ListOption] = {},
    default_texts: Mapping[str, str] = {},
) -> None:
    """Add a flag to `parser` for each field of `model` that is in `include`, if that is given, and not in `exclude`.

    A field in `list_options` takes several values. `default_texts` replaces the default that the help shows. A flag
    that is not given is parsed as None, so that a config file can supply its value.
    """
    for name, spec in get_option_specs(model).items():
        if name in exclude or (include is not None and name not in include):
            continue
        keywords = _build_flag_keywords(spec, default_texts.get(name))
        if name in list_options:
            parse_values, help_suffix = list_options[name]
            keywords["type"] = parse_values
            keywords["help"] += f"; {help_suffix}"
        parser.add_argument(format_flag(name), **keywords)


def get_option_values(arguments: argparse.Namespace, model: type[OptionModel]) -> dict[str, Any]:
    """Return the values of the fields of `model` whose flags were given in `arguments`."""
    values = {name: getattr(arguments, name, None) for name in get_option_specs(model)}
    return {name: value for name, value in values.items() if value is not None}


def get_settings_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `Settings` that the flags in `arguments` give, without those of `--config`."""
    keywords = get_option_values(arguments, Settings)
    if "input" in keywords:
        keywords["input"] = ",".join(keywords["input"])
    if "stop" in keywords:
        # A newline or a tab is hard to type in a shell.
        keywords["stop"] = [stop.replace("\\n", "\n").replace("\\t", "\t") for stop in keywords["stop"]]
    return keywords


def read_settings_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `Settings` from the `--config` file, overridden by the flags in `arguments`."""
    return merge_config_file(get_settings_keywords(arguments), getattr(arguments, "config", None))


def create_settings(keywords: dict[str, Any]) -> Settings:
    """Create the settings for `keywords`, and load their task so that an invalid one fails before any slow import."""
    settings = Settings.from_keywords(keywords)
    settings.load_task()
    return settings


def parse_settings(arguments: argparse.Namespace) -> Settings:
    """Return the settings that the flags in `arguments` and the `--config` file give."""
    return create_settings(read_settings_keywords(arguments))


def _build_flag_keywords(spec: OptionSpec, default_text: str | None) -> dict[str, Any]:
    """Return the keywords of `add_argument` for the option `spec`."""
    if spec.value_type is bool:
        return {"help": spec.help, "action": argparse.BooleanOptionalAction}
    default = default_text or spec.default
    keywords: dict[str, Any] = {"help": spec.help if default is None else f"{spec.help} (default: {default})"}
    if spec.choices:
        keywords["metavar"] = "|".join(spec.choices)
    if spec.value_type is list:
        keywords["action"] = "append"
    else:
        keywords["type"] = spec.value_type
    return keywords
