"""Fingerprints a local model directory by its content, without reading all of its weights."""

import hashlib
import json
import re
from pathlib import Path
from typing import BinaryIO

from shotcaller.hashing import hash_values
from shotcaller.iteration import map_in_threads

METADATA_EXTENSIONS = {".safetensors", ".bin", ".json", ".model", ".txt", ".jinja", ".py"}
CONTENT_EXTENSIONS = {*METADATA_EXTENSIONS, ".tiktoken"}
WEIGHT_EXTENSIONS = {".safetensors", ".bin"}
REFERENCING_FILE_PATTERNS = ("modules.json", "config.json", "*.index.json", "*.py")
CHAT_TEMPLATE_DIRECTORY = "additional_chat_templates"
MAX_UNSAMPLED_BYTES = 32 * 2**20
EDGE_BYTES = 2**20  # PyTorch's zip format ends in a checksum of each tensor
SAMPLE_BYTES = 4096
EVEN_SAMPLE_COUNT = 256


def fingerprint_directory(directory: Path) -> str:
    """Return `METADATA-CONTENT`, the hashes of the file metadata and of the content of the model in `directory`."""
    paths = _list_model_files(directory)
    names = [path.relative_to(directory).as_posix() for path in paths]
    content_hash = hash_values(names, list(map_in_threads(_hash_file, paths)))
    return f"{_hash_metadata(directory)}-{content_hash}"


def _hash_metadata(directory: Path) -> str:
    """Hash the names, sizes and modification times of the top-level files. The value is part of the run format."""
    paths = sorted(path for path in directory.iterdir() if path.suffix in METADATA_EXTENSIONS)
    file_versions = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hash_values(str(directory.resolve()), file_versions)


def _list_model_files(directory: Path) -> list[Path]:
    """Return the model's files in `directory`, and in the subdirectories that its configuration or its code names.

    Other subdirectories, such as training checkpoints or the output of a job, change without changing the model.
    """
    referencing_paths = [path for pattern in REFERENCING_FILE_PATTERNS for path in directory.glob(pattern)]
    references = "\n".join(path.read_text("utf-8", "replace") for path in referencing_paths)
    paths = []
    for child in directory.iterdir():
        if not child.is_dir():
            paths.append(child)
        elif child.name == CHAT_TEMPLATE_DIRECTORY or re.search(rf'("|\./| \.){re.escape(child.name)}\b', references):
            paths.extend(child.rglob("*", recurse_symlinks=True))
    return sorted(path for path in paths if path.suffix in CONTENT_EXTENSIONS and path.is_file())


def _hash_file(path: Path) -> str:
    """Hash the whole file at `path` or, if it is a large file of weights, its modification time and samples of it."""
    status = path.stat()
    size = status.st_size
    with path.open("rb") as file:
        if path.suffix not in WEIGHT_EXTENSIONS or size <= MAX_UNSAMPLED_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        ranges = [(0, EDGE_BYTES), (max(0, size - EDGE_BYTES), EDGE_BYTES)]
        ranges.extend((size * index // EVEN_SAMPLE_COUNT, SAMPLE_BYTES) for index in range(EVEN_SAMPLE_COUNT))
        if path.suffix == ".safetensors":
            ranges.extend(_list_tensor_ranges(file, size))
        hasher = hashlib.sha256(f"{size} {status.st_mtime_ns}".encode())
        for offset, length in sorted(ranges):
            file.seek(offset)
            hasher.update(file.read(length))
    return hasher.hexdigest()


def _list_tensor_ranges(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """Return the offset and the length of the header of the safetensors `file`, and of the middle of each tensor."""
    header_length = int.from_bytes(file.read(8), "little")
    data_offset = 8 + header_length
    if data_offset > size:
        raise ValueError(f"{Path(file.name).name} has no safetensors header")
    header = json.loads(file.read(header_length))
    header.pop("__metadata__", None)
    ranges = [(0, data_offset)]
    for tensor in header.values():
        start, end = tensor["data_offsets"]
        ranges.append((data_offset + max(start, (start + end - SAMPLE_BYTES) // 2), SAMPLE_BYTES))
    return ranges
