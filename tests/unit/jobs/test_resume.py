"""What a job has left to do, for each state of its output directory."""

from types import SimpleNamespace

import pytest

from shotcaller.errors import ShotcallerError
from shotcaller.execution.manifest import StageManifest
from shotcaller.graders.base import GRADING_VERSION
from shotcaller.jobs.resume import ResumePlan, RunState, StageState, plan_resume
from shotcaller.storage import Location

INPUTS = {"seed": 0, "temperature": 0.0}
GRADER = SimpleNamespace(name="text", is_custom=False)


def build_stage(*, has_answers=False, is_finished=True, **attributes):
    attributes = {"inputs": INPUTS, "grader_name": "text", "grading_version": GRADING_VERSION} | attributes
    manifest = StageManifest().with_changes(**attributes)
    return StageState(manifest=manifest, has_work=True, has_answers=has_answers, is_finished=is_finished)


def build_state(**stages):
    return RunState(directory=Location("/out"), **stages)


FINISHED = build_stage()
PARTIAL = build_stage(is_finished=False)
ANSWERED = build_stage(has_answers=True)
PARTLY_ANSWERED = build_stage(has_answers=True, is_finished=False)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ({}, ResumePlan(needs_selection=True, needs_generation=True)),
        ({"selections": PARTIAL}, ResumePlan(needs_selection=True, needs_generation=True)),
        ({"selections": FINISHED, "results": FINISHED}, ResumePlan(needs_generation=True)),
        ({"selections": FINISHED, "results": PARTLY_ANSWERED}, ResumePlan(needs_generation=True)),
        ({"selections": FINISHED, "results": ANSWERED}, ResumePlan()),
        ({"results": ANSWERED}, ResumePlan()),
        (
            {"selections": FINISHED, "results": build_stage(has_answers=True, unavailable_count=1)},
            ResumePlan(needs_generation=True),
        ),
    ],
)
def test_a_graded_job_does_what_is_missing(stages, expected):
    assert plan_resume(build_state(**stages), INPUTS, GRADER) == expected


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ({}, ResumePlan(needs_selection=True, needs_copy=True)),
        ({"selections": FINISHED, "results": PARTIAL}, ResumePlan(needs_copy=True)),
        ({"selections": FINISHED, "results": ANSWERED}, ResumePlan()),
        ({"selections": FINISHED, "results": PARTLY_ANSWERED}, ResumePlan(reports_selections=True)),
    ],
)
def test_an_ungraded_job_never_replaces_answers(stages, expected):
    assert plan_resume(build_state(**stages), INPUTS, None) == expected


@pytest.mark.parametrize("change", [{"grader_name": "number"}, {"grader_name": None}, {"grading_version": None}])
def test_answers_with_other_grades_are_regraded(change):
    state = build_state(selections=FINISHED, results=build_stage(has_answers=True, **change))
    plan = plan_resume(state, INPUTS, GRADER)
    assert plan == ResumePlan(needs_regrading=True, has_mixed_grades=True)
    assert plan.is_complete


def test_a_custom_grader_always_regrades():
    state = build_state(selections=FINISHED, results=ANSWERED)
    assert plan_resume(state, INPUTS, SimpleNamespace(name="text", is_custom=True)) == ResumePlan(needs_regrading=True)


@pytest.mark.parametrize("stage_name", ["selections", "results", "race"])
def test_work_from_other_inputs_is_rejected(stage_name):
    with pytest.raises(ShotcallerError, match="differs in seed"):
        plan_resume(build_state(**{stage_name: PARTIAL}), INPUTS | {"seed": 1}, GRADER)


def test_generation_inputs_may_change_after_every_request_failed():
    selections = build_stage(inputs={"seed": 0})
    state = build_state(selections=selections, results=build_stage(all_requests_failed=True))
    assert plan_resume(state, INPUTS | {"temperature": 1.0}, GRADER) == ResumePlan(needs_generation=True)


def test_the_results_of_the_grade_command_are_rejected():
    state = build_state(results=build_stage(inputs={"graded file": "0"}))
    with pytest.raises(ShotcallerError, match="results of `shotcaller grade`"):
        plan_resume(state, INPUTS, GRADER)
