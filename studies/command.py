"""`shotcaller study NAME`."""

import argparse
from typing import TYPE_CHECKING

from shotcaller.config.settings import COMPARED_SETTINGS, Settings
from shotcaller.errors import ShotcallerError
from shotcaller.imports import pause_garbage_collection
from shotcaller.jobs.arguments import add_option_flags, get_option_values, get_settings_keywords
from shotcaller.studies.options import StudyOptions
from shotcaller.studies.recipe_loader import RECIPE_PATHS, ExperimentConfig, load_recipe
from shotcaller.studies.registry import STUDIES, create_study

if TYPE_CHECKING:
    from shotcaller.execution.stage import Record
    from shotcaller.studies.base import Study
    from shotcaller.studies.runner import StudyRunner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`, and list the studies and recipes in its help."""
    study_lines = [f"  {name:<13}{spec.description}" for name, spec in STUDIES.items()]
    recipe_lines = [f"  {name}" for name in RECIPE_PATHS]
    parser.epilog = "\n".join(["studies:", *study_lines, "", "recipes:", *recipe_lines])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("name", help="a study, a recipe, or the path of a recipe")
    parser.add_argument("--out", required=True, help="directory for the table, the figures and the runs")
    parser.add_argument("--pool", help="demonstrations")
    parser.add_argument("--queries", help="queries, with their answers")
    parser.add_argument("--data", help="directory of the data sets that a recipe reads: a path or s3://")
    parser.add_argument("--small", action="store_true", help="run a recipe on two small models and a sample")
    add_option_flags(parser, StudyOptions)
    add_option_flags(
        parser,
        Settings,
        list_options=dict.fromkeys(COMPARED_SETTINGS, (str, "several, with commas")),
        default_texts=dict.fromkeys(COMPARED_SETTINGS, "the study's"),
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Run the study or recipe that `arguments` name, and print its table."""
    flags = get_settings_keywords(arguments) | get_option_values(arguments, StudyOptions)
    for name in ("pool", "queries"):
        if getattr(arguments, name):
            flags[name] = getattr(arguments, name)
    study_name, experiments = load_recipe(
        arguments.name, flags, is_small=arguments.small, data_directory=arguments.data
    )
    print(_run_study(study_name, experiments, arguments.out))


def _run_study(study_name: str, experiments: list[ExperimentConfig], output_path: str) -> str:
    with pause_garbage_collection():
        from shotcaller.execution.lease import acquire_lease
        from shotcaller.jobs.executors import open_executor
        from shotcaller.jobs.locations import resolve_locations
        from shotcaller.jobs.output_files import reserve_output_files
        from shotcaller.runtime import ModelRuntime
        from shotcaller.studies.report import TABLE_FILE_NAME, format_file_name, list_report_files, write_report
        from shotcaller.studies.runner import StudyRunner

        study = create_study(study_name)
    if study.uses_pool and not all(experiment.pool_path and experiment.queries_path for experiment in experiments):
        raise ShotcallerError(f"The study {study_name} needs --pool and --queries.")
    all_settings = []
    for experiment in experiments:
        settings, output_directory = resolve_locations(experiment.create_settings(study.default_settings), output_path)
        all_settings.append(settings)
    assert output_directory

    runtime = ModelRuntime()
    with (
        open_executor(all_settings[0], runtime, output_directory) as executor,
        acquire_lease(output_directory) as lease,
    ):
        marker_file = output_directory / f"_{study_name}"
        if (output_directory / TABLE_FILE_NAME).exists() and not marker_file.exists():
            raise ShotcallerError(
                f"{output_directory} holds something other than the study {study_name}: choose another --out."
            )
        runners = {}
        for experiment, settings in zip(experiments, all_settings, strict=True):
            run_directory = output_directory / "runs" / format_file_name(experiment.title)
            title = experiment.title if study.uses_pool else study_name
            runners[title] = StudyRunner(experiment, settings, run_directory, executor, runtime)
        reserve_output_files(lease, list_report_files(study, runners), has_written=marker_file.exists())
        records_by_title = _collect_records(study, runners)
        marker_file.write_bytes(b"")
        return write_report(study, records_by_title, lease)


def _collect_records(study: Study, runners: dict[str, StudyRunner]) -> dict[str, list[Record]]:
    if study.uses_pool:
        # An invalid file is reported before the first experiment runs.
        for runner in runners.values():
            runner.load_data()
    records_by_title = {}
    for title, runner in runners.items():
        records_by_title[title] = study.collect_records(runner)
        runner.runtime.release_models()  # the next experiment may use another model
    return records_by_title
