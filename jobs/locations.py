"""Resolves the directories that a job writes to, and rejects those where its results would be lost."""

import os

from shotcaller.config.settings import Settings
from shotcaller.errors import ConfigError, ShotcallerError, format_option
from shotcaller.jobs.executors import runs_on_cluster
from shotcaller.storage import Location

# Ray unpacks a submitted job's working directory under this path, and deletes it when the job ends.
RAY_WORKING_DIRECTORY_MARKER = "/runtime_resources/working_dir_files/"
CLUSTER_INDEX_NAME = "shotcaller-index"


def resolve_locations(
    settings: Settings, out: str | os.PathLike[str] | None, *, defaults_to_memory: bool = False
) -> tuple[Settings, Location | None]:
    """Return `settings` with a cluster's default index, and the output directory that `out` names.

    If `out` is None, the directory is a new one in memory when `defaults_to_memory` is true, and otherwise None.
    """
    if out == "":
        raise ConfigError("out", "is empty: name a directory")
    output_directory = None if out is None else _parse_directory("out", os.fspath(out))
    is_in_memory = output_directory is None and defaults_to_memory
    if not settings.index and runs_on_cluster(settings, is_in_memory=is_in_memory):
        if output_directory is None:
            raise ShotcallerError(f"On a cluster, set {format_option('index')} to a shared mount or s3://.")
        settings = settings.replace(index=str(output_directory.parent / CLUSTER_INDEX_NAME))
    if settings.index:
        _parse_directory("index", settings.index)
    return settings, Location.create_in_memory() if is_in_memory else output_directory


def _parse_directory(option: str, name: str) -> Location:
    """Return the directory `name`, the value of the setting `option`, if its files outlive the job."""
    directory = Location.parse(name)
    if directory.is_in_memory:
        raise ConfigError(option, f"must be a path or s3://, got {name!r}, which is in this process's memory")
    if not directory.is_remote and RAY_WORKING_DIRECTORY_MARKER in f"{os.path.realpath(directory.path)}/":
        raise ConfigError(
            option,
            "is in the job's temporary copy of its working directory, which Ray deletes afterwards: "
            "use s3:// or a shared mount's absolute path",
        )
    return directory
