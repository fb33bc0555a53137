"""Decides what remains to be done in an output directory, from its stored manifests and the job's current inputs."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shotcaller.config.resolved import DERIVED_SETTINGS
from shotcaller.errors import DamagedFileError, ShotcallerError, format_option
from shotcaller.execution.manifest import StageManifest, validate_format, validate_same_inputs
from shotcaller.execution.store import RunStore, StageStore
from shotcaller.graders.base import GRADING_VERSION, Grader
from shotcaller.jobs.inputs import GRADED_FILE_KEY, Inputs
from shotcaller.storage import Location

SWEEP_MANIFEST_NAME = "_sweep.json"


@dataclass(frozen=True, kw_only=True)
class StageState:
    """A snapshot of a stage in storage. The default is a stage that has not begun."""

    manifest: StageManifest = field(default_factory=StageManifest)
    has_work: bool = False
    has_answers: bool = False
    is_finished: bool = False

    @classmethod
    def from_store(cls, store: StageStore) -> StageState:
        """Read the state of `store`."""
        return cls(
            manifest=store.manifest,
            has_work=store.has_work,
            has_answers=store.has_answers,
            is_finished=store.is_finished,
        )


@dataclass(frozen=True, kw_only=True)
class RunState:
    """A snapshot of the stages in the output directory `directory`."""

    directory: Location
    selections: StageState = field(default_factory=StageState)
    results: StageState = field(default_factory=StageState)
    race: StageState = field(default_factory=StageState)

    @classmethod
    def from_store(cls, store: RunStore) -> RunState:
        """Read the state of `store`."""
        return cls(
            directory=store.directory,
            selections=StageState.from_store(store.selections),
            results=StageState.from_store(store.results),
            race=StageState.from_store(store.race),
        )


@dataclass(frozen=True, kw_only=True)
class ResumePlan:
    """The steps that a job has left, in the order in which they run."""

    needs_selection: bool = False
    needs_generation: bool = False
    needs_copy: bool = False  # the selections become the results of an ungraded job
    needs_regrading: bool = False
    reports_selections: bool = False  # an ungraded job must not replace a graded job's partial results
    has_mixed_grades: bool = False  # another grader graded the stored results

    @property
    def is_complete(self) -> bool:
        """Whether the directory already has the job's results, apart from any regrading."""
        return not (self.needs_selection or self.needs_generation or self.needs_copy or self.reports_selections)


def plan_resume(state: RunState, inputs: Inputs, grader: Grader | None) -> ResumePlan:
    """Return what a job with `inputs` has left to do, given `state`. `grader` is None if the job only selects.

    Raise `ShotcallerError` if `state` has work that was computed from other inputs.
    """
    _validate_state(state, inputs)
    results = state.results
    needs_selection = not state.selections.is_finished
    if grader is None:
        if results.is_finished:
            return ResumePlan()
        return ResumePlan(
            needs_selection=needs_selection, needs_copy=not results.has_answers, reports_selections=results.has_answers
        )
    is_complete = results.is_finished and results.has_answers and not results.manifest.unavailable_count
    stored_grader = (results.manifest.grader_name, results.manifest.grading_version)
    has_mixed_grades = results.has_answers and stored_grader != (grader.name, GRADING_VERSION)
    return ResumePlan(
        needs_selection=needs_selection and not is_complete,
        needs_generation=not is_complete,
        # A user's grader can change in a file that is not hashed, such as one that it imports.
        needs_regrading=has_mixed_grades or (results.has_answers and grader.is_custom),
        has_mixed_grades=has_mixed_grades,
    )


def read_stored_defaults(output_directory: Location) -> dict[str, Any]:
    """Return the values of `DERIVED_SETTINGS` that the work in `output_directory` got by default.

    Those defaults depend on the grader, which may change between attempts. A manifest that does not list its
    `derived_settings` is taken to have derived them all.
    """
    stages = [stage for stage in RunStore(output_directory).list_stages() if not stage.has_damaged_manifest]
    manifests = [stage.manifest for stage in stages if stage.has_work and not stage.manifest.all_requests_failed]
    with suppress(DamagedFileError):
        manifests.append(read_sweep_manifest(output_directory))
    defaults: dict[str, Any] = {}
    for manifest in manifests:
        names = DERIVED_SETTINGS if manifest.derived_settings is None else manifest.derived_settings
        defaults |= {name: manifest.inputs[name] for name in names if name in manifest.inputs}
    return defaults


def read_sweep_manifest(output_directory: Location) -> StageManifest:
    """Return the manifest of the sweep in `output_directory`, which is empty if there is none."""
    path = output_directory / SWEEP_MANIFEST_NAME
    if not path.exists():
        return StageManifest()
    try:
        stored_values = json.loads(path.read_bytes())
        version = stored_values["format"]
    except ValueError, KeyError, TypeError:
        raise DamagedFileError(f"{path} is damaged.") from None
    validate_format(output_directory, version)
    return StageManifest.from_stored(stored_values)


def _validate_state(state: RunState, inputs: Inputs) -> None:
    if GRADED_FILE_KEY in state.results.manifest.inputs:
        raise ShotcallerError(
            f"{state.directory} holds the results of `shotcaller grade`: choose another {format_option('out')}."
        )
    stages = [state.selections, state.results, state.race]
    if state.results.manifest.all_requests_failed:
        # No answer is lost, so the user may correct the server's address or a parameter.
        stages = [state.selections, state.race]
    for stage in stages:
        if stage.has_work:
            validate_same_inputs(state.directory, stage.manifest.inputs, inputs)
