"""A study's own stage on Ray."""

from support.studies import run_study, run_study_command


def test_analysis_runs_on_ray_workers_and_resumes(job_flags, request):
    _, records = run_study("attention", **job_flags, shots=2, workers=2)
    assert [record["row"] for record in records] == list(range(7))
    for record in records:
        assert len(record["first"]) == 3
        assert 0 < record["first"][0] + record["last"][0] < 1

    request.getfixturevalue("forbid_model_loading")
    _, resumed_records = run_study("attention", **job_flags, shots=2)
    assert resumed_records == records
    assert run_study_command("attention", **job_flags, shots=3) == 2
