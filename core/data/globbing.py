"""Expands a directory or a glob, local or in an object store, to data files."""

import logging
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from shotcaller.errors import ShotcallerError
from shotcaller.storage import Location

NON_DATA_PATH = re.compile(r"(?:^|/)(?:[._~]|(?:readme|licen[cs]e)(?:\.txt)?$)|\.md$", re.IGNORECASE)
SPLIT_NAME = re.compile(
    r"(?<![a-z])(train|test|dev|e?val|hold-?out|queries)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])"
)

logger = logging.getLogger(__name__)


def find_data_files(location: Location, source_name: str, query_files: Sequence[Location] = ()) -> list[Location]:
    """Return the files of the file, directory or glob at `location`, which messages call `source_name`.

    They are sorted by path, with numbers compared by value, so part-10 follows part-9. A directory or a glob
    excludes `query_files`, which would otherwise become demonstrations.
    """
    if location.is_directory():
        files = _exclude_query_files(_exclude_directories(_list_descendants(location)), query_files, source_name)
        _validate_single_split(files, location, source_name)
    elif location.exists():
        return [location]
    elif _is_glob(location):
        files = _exclude_query_files(_exclude_directories(_expand_glob(location)), query_files, source_name)
    else:
        raise ShotcallerError(f"{source_name} does not exist.")
    if not files:
        raise ShotcallerError(f"{source_name} matches no data file: check the path.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path))


def _validate_single_split(files: list[Location], directory: Location, source_name: str) -> None:
    """Reject a directory with several splits, whose test rows would otherwise become demonstrations."""
    file_names_by_split = {}
    for file in files:
        relative_path = file.path[len(directory.path) :]
        file_names_by_split[frozenset(SPLIT_NAME.findall(relative_path.lower()))] = file.name
    if len(file_names_by_split) > 1:
        raise ShotcallerError(
            f"{source_name} seems to hold several splits ({', '.join(file_names_by_split.values())}): "
            "name the files that you mean with a glob, such as '*train*', or '*' for all."
        )


def _exclude_query_files(files: list[Location], query_files: Sequence[Location], source_name: str) -> list[Location]:
    """Return the `files` that are not among `query_files` under any name, and log the others."""
    if not query_files:
        return files
    query_identities = set(map(_get_file_identity, query_files))
    remaining_files = []
    for file in files:
        if _get_file_identity(file) in query_identities:
            logger.warning("Left %s out of the pool, because it holds the queries.", file)
        else:
            remaining_files.append(file)
    if files and not remaining_files:
        raise ShotcallerError(f"{source_name} matches only the files of the queries: check the path of the pool.")
    return remaining_files


def _get_file_identity(file: Location) -> tuple[str | int, str | int]:
    """Return a key that is equal for all symbolic and hard links to `file`."""
    if not file.is_on_disk or not Path(file.path).exists():
        return file.scheme, file.path
    file_status = Path(file.path).stat()
    return file_status.st_dev, file_status.st_ino


def _exclude_directories(locations: list[Location]) -> list[Location]:
    return [location for location in locations if not location.is_directory()]


def _list_descendants(directory: Location) -> list[Location]:
    descendants = directory.list_children(recursive=True)
    return [entry for entry in descendants if not NON_DATA_PATH.search(entry.path[len(directory.path) :])]


def _is_glob(location: Location) -> bool:
    return any(character in location.path for character in "*?[")


def _expand_glob(pattern: Location) -> list[Location]:
    """Return the entries that match `pattern`. The standard `glob` module supports only local paths."""
    if pattern.exists():
        return [pattern]
    if not _is_glob(pattern) or pattern.parent == pattern:
        return []
    directories = [parent for parent in _expand_glob(pattern.parent) if parent.is_directory()]
    if pattern.name == "**":
        return directories + [entry for directory in directories for entry in _list_descendants(directory)]
    children = (child for directory in directories for child in directory.list_children())
    return [
        child for child in children if fnmatchcase(child.name, pattern.name) and not NON_DATA_PATH.search(child.name)
    ]
