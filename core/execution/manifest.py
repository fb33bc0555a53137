"""The `_stage.json` file of a stage: what its output was computed from and, once it is finished, the outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from shotcaller.config.redaction import redact_settings
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.storage import Location

RUN_FORMAT = 3

# The values are part of the run format, so they must not follow a renamed attribute.
STORED_KEYS = {
    "inputs": "inputs",
    "derived_settings": "derived_settings",
    "row_count": "rows",
    "partition_size": "unit",
    "shard_count": "shards",
    "is_finished": "finished",
    "is_graded": "graded",
    "all_requests_failed": "in_vain",
    "unavailable_count": "unavailable",
    "unencoded_rows": "unencoded",
    "auto_evidence": "auto",
    "settings": "settings",
    "stage_stats": "stages",
    "versions": "versions",
    "pool_summary": "pool",
    "near_duplicates": "near_copies",
    "variants": "arms",
    "seed_count": "seeds",
    "grader_name": "grader",
    "grading_version": "grading_version",
}


@dataclass(frozen=True, kw_only=True)
class StageManifest:
    """A typed view of `stored_values`, the content of the file. An attribute whose key is absent has its default.

    Create one with `from_stored` and change it with `with_changes`, which both preserve unknown keys.
    """

    stored_values: dict[str, Any] = field(default_factory=dict, repr=False)
    inputs: dict[str, Any] = field(default_factory=dict)  # all that the output depends on; compared on resume
    derived_settings: list[str] | None = None  # the settings in `inputs` that got their values by default
    row_count: int = 0
    partition_size: int = 0
    shard_count: int = 0
    is_finished: bool = False
    is_graded: bool = False
    all_requests_failed: bool = False  # the server has not answered a single request
    unavailable_count: int = 0  # the results that the next attempt requests again
    unencoded_rows: list[tuple[int, str]] = field(default_factory=list)  # pairs of pool index and error message
    auto_evidence: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    stage_stats: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    pool_summary: dict[str, Any] = field(default_factory=dict)
    near_duplicates: dict[str, Any] = field(default_factory=dict)
    variants: list[Any] = field(default_factory=list)
    seed_count: int | None = None
    grader_name: str | None = None  # None while the partitions are graded by different graders
    grading_version: int | None = None

    @classmethod
    def from_stored(cls, stored_values: Mapping[str, Any]) -> Self:
        """Return the manifest whose file contains `stored_values`."""
        # An earlier release stored the secrets in `extra_body`.
        redacted = {key: redact_settings(stored_values[key]) for key in ("inputs", "settings") if key in stored_values}
        stored_values = {**stored_values, **redacted}
        attributes = {name: stored_values[key] for name, key in STORED_KEYS.items() if key in stored_values}
        return cls(stored_values=dict(stored_values), **attributes)

    @property
    def is_empty(self) -> bool:
        """Whether the stage has no manifest file yet."""
        return not self.stored_values

    def with_changes(self, **attributes: Any) -> Self:
        """Return a copy that also stores `attributes`."""
        changes = {STORED_KEYS[name]: value for name, value in attributes.items()}
        return self.from_stored({"format": RUN_FORMAT, **self.stored_values, **changes})


def validate_format(location: Location, version: int) -> None:
    """Raise `ShotcallerError` unless `version`, the run format of `location`, is `RUN_FORMAT`."""
    if version != RUN_FORMAT:
        advice = "upgrade shotcaller" if version > RUN_FORMAT else f"choose another {format_option('out')}"
        raise ShotcallerError(f"{location} has run format {version}, not {RUN_FORMAT}: {advice}.")


def validate_same_inputs(
    directory: Location, stored_inputs: Mapping[str, Any], current_inputs: Mapping[str, Any]
) -> None:
    """Raise `ShotcallerError` if `current_inputs` differ from the `stored_inputs` of the run in `directory`.

    Only the keys that both have are compared.
    """
    from shotcaller.config.settings import Settings  # actors import this module, and must start quickly

    differences = []
    for name, value in current_inputs.items():
        if name not in stored_inputs or stored_inputs[name] == value:
            continue
        if name in Settings.model_fields:
            differences.append(f"{name} (it has {stored_inputs[name]!r:.80})")
        else:  # a hash, whose value tells the user nothing
            differences.append(name)
    if differences:
        raise ShotcallerError(
            f"{directory} holds a run that differs in {', '.join(differences)}: "
            f"use the same to resume it, or choose another {format_option('out')}."
        )
