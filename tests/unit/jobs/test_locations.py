"""The directories that a job may write to."""

import pytest

from shotcaller.config.settings import Settings
from shotcaller.errors import ShotcallerError
from shotcaller.jobs.locations import resolve_locations
from shotcaller.storage import Location


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr("shotcaller.jobs.executors.uses_cluster", lambda: True)


def test_the_default_index_on_a_cluster_is_next_to_the_output_directory(cluster, tmp_path):
    settings, output_directory = resolve_locations(Settings(), tmp_path / "out")
    assert settings.index == str(tmp_path / "shotcaller-index")
    assert output_directory == Location.parse(tmp_path / "out")
    with pytest.raises(ShotcallerError, match="On a cluster, set `index`"):
        resolve_locations(Settings(), None)


def test_a_local_job_ignores_the_cluster(cluster):
    assert resolve_locations(Settings(executor="local"), None) == (Settings(executor="local"), None)
    settings, output_directory = resolve_locations(Settings(), None, defaults_to_memory=True)
    assert settings.index is None
    assert output_directory.is_in_memory


def test_an_empty_output_directory_name_is_rejected():
    with pytest.raises(ShotcallerError, match="`out` is empty"):
        resolve_locations(Settings(), "")


@pytest.mark.parametrize("option", ["out", "index"])
def test_a_directory_that_ends_with_the_job_is_rejected(tmp_path, option):
    directories = {
        "temporary copy": tmp_path / "runtime_resources/working_dir_files/job/results",
        "process's memory": Location.create_in_memory(),
    }
    for message, directory in directories.items():
        names = {"out": None, "index": None, option: str(directory)}
        with pytest.raises(ShotcallerError, match=f"`{option}` .*{message}"):
            resolve_locations(Settings(index=names["index"]), names["out"])
