"""Writes the reports of a command to its output directory, without ever replacing or deleting a user's file.

The directory has a registry with the hash of each file that a command wrote. Any other file is the user's, and so is
one that was edited. The directories of stages are not registered: `StageStore` recognizes them by their manifests.
"""

import hashlib
import json
import logging
import re
from collections.abc import Sequence

from shotcaller.errors import ShotcallerError, format_option
from shotcaller.execution.lease import DirectoryLease
from shotcaller.execution.store import RunStore
from shotcaller.storage import Location

REGISTRY_FILE_NAME = "_shotcaller.json"
SUMMARY_FILE_NAME = "summary.json"
PAGE_FILE_NAME = "report.html"
AUTO_CONFIG_NAME = "auto.yaml"
LATENCY_FILE_NAME = "latency.json"
FIRST_BATCH_FILE_NAME = "openai-batch.jsonl"

type Registry = dict[str, list[str]]
"""The hashes that each file may have. There are two while it is being replaced."""

type NamePattern = str | re.Pattern[str]
"""A file name, or a regular expression that matches whole names."""

logger = logging.getLogger(__name__)


def validate_output_files(directory: Location, patterns: Sequence[NamePattern]) -> None:
    """Raise `ShotcallerError` if `directory` has a user's file that matches any of `patterns`."""
    registry = _read_registry(directory)
    _validate_ownership(directory, patterns, _infer_registry(directory) if registry is None else registry)


def reserve_output_files(lease: DirectoryLease, patterns: Sequence[NamePattern], *, has_written: bool = False) -> None:
    """Do as `validate_output_files` in the directory of `lease`, and create its registry. Call this before any work.

    `has_written` says that the command has written to the directory before. If there is no registry, as after an
    earlier release, the files that match `patterns` are then taken to be its own.
    """
    registry = _read_registry(lease.target)
    if registry is not None:
        _validate_ownership(lease.target, patterns, registry)
        return
    registry = _infer_registry(lease.target, patterns if has_written else ())
    _validate_ownership(lease.target, patterns, registry)
    _write_registry(lease, registry)


def write_output_file(lease: DirectoryLease, name: str, content: bytes) -> Location:
    """Write `content` to the file `name` in the directory of `lease`, unless it is a user's, and return the file."""
    file = lease.target / name
    registry = _read_registry(lease.target) or {}
    old_hashes = [_get_registered_hash(file, registry)] if file.exists() else []
    new_hash = _hash_content(content)
    if old_hashes != [new_hash]:
        _write_registry(lease, registry | {name: [*old_hashes, new_hash]})
        file.write_bytes(content)
    return file


def remove_output_file(lease: DirectoryLease, name: str) -> None:
    """Delete the file `name`, if it exists, from the directory of `lease`. Raise instead if it is a user's."""
    file = lease.target / name
    if file.exists():
        _get_registered_hash(file, _read_registry(lease.target) or {})
        lease.confirm()
        file.remove()


def _validate_ownership(directory: Location, patterns: Sequence[NamePattern], registry: Registry) -> None:
    for file in _find_files(directory, patterns):
        _get_registered_hash(file, registry)


def _get_registered_hash(file: Location, registry: Registry) -> str:
    """Return the hash of the existing `file`, or raise `ShotcallerError` if `registry` does not have it."""
    problem = "exists and is not part of a run"
    if file.name in registry and not file.is_directory():
        content_hash = _hash_content(file.read_bytes())
        if content_hash in registry[file.name]:
            return content_hash
        problem = "has changed since shotcaller wrote it, and would be replaced"
    raise ShotcallerError(f"{file} {problem}: move it, or choose another {format_option('out')}.")


def _find_files(directory: Location, patterns: Sequence[NamePattern]) -> list[Location]:
    # Names are looked up directly, because a file system may ignore their case.
    files = [directory / name for name in patterns if isinstance(name, str) and (directory / name).exists()]
    expressions = [pattern for pattern in patterns if isinstance(pattern, re.Pattern)]
    if expressions and directory.is_directory():
        children = directory.list_children()
        files += [child for child in children if any(pattern.fullmatch(child.name) for pattern in expressions)]
    return files


def _infer_registry(directory: Location, patterns: Sequence[NamePattern] = ()) -> Registry:
    """Return a registry of the files that the stages in `directory` account for, and of those that match `patterns`."""
    names = []
    for stage in RunStore(directory).list_stages():
        names.append(SUMMARY_FILE_NAME)
        if stage.has_damaged_manifest:
            continue
        manifest = stage.manifest
        if manifest.is_graded:
            names.append(LATENCY_FILE_NAME)
        if manifest.seed_count:
            names.append(PAGE_FILE_NAME)
        if manifest.auto_evidence:
            names.append(AUTO_CONFIG_NAME)
        if manifest.settings.get("engine") == "openai":
            names.append(FIRST_BATCH_FILE_NAME)
    files = _find_files(directory, [*set(names), *patterns])
    return {file.name: [_hash_content(file.read_bytes())] for file in files if not file.is_directory()}


def _read_registry(directory: Location) -> Registry | None:
    path = directory / REGISTRY_FILE_NAME
    if not path.exists():
        return None
    try:
        return dict(json.loads(path.read_bytes())["files"])
    except ValueError, KeyError, TypeError:
        logger.warning("%s is damaged: recreating it.", path)
        return None


def _write_registry(lease: DirectoryLease, registry: Registry) -> None:
    lease.confirm()
    (lease.target / REGISTRY_FILE_NAME).write_bytes(json.dumps({"files": registry}, indent=2).encode())


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
