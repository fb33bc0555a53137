"""Writes a run's prompts in the input format of OpenAI's Batch API, which `vllm run-batch` also reads."""

import json
import re
from collections.abc import Iterable, Iterator

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.store import RunStore, StageStore
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.openai import OpenAIGenerator
from shotcaller.jobs.output_files import remove_output_file, reserve_output_files, write_output_file
from shotcaller.pipeline.selection import Selection
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

# The limits of OpenAI's Batch API.
MAX_REQUESTS_PER_FILE = 50_000
MAX_BYTES_PER_FILE = 200_000_000
FILE_NAME_PATTERN = re.compile(r"openai-batch(-\d+)?\.jsonl")


def write_batch_files(config: ResolvedConfig, runtime: ModelRuntime, output_directory: Location) -> list[Location]:
    """Write a request for each selection in `output_directory` that has no error, and return the files."""
    files = []
    with acquire_lease(output_directory) as lease:
        reserve_output_files(lease, [FILE_NAME_PATTERN])
        requests = _encode_requests(config, runtime, RunStore(output_directory, lease).selections)
        for file_number, content in enumerate(_split_into_files(requests), start=1):
            suffix = "" if file_number == 1 else f"-{file_number}"
            files.append(write_output_file(lease, f"openai-batch{suffix}.jsonl", content))
        # An earlier batch, for another generator, may have had more files.
        for child in output_directory.list_children():
            if FILE_NAME_PATTERN.fullmatch(child.name) and child not in files:
                remove_output_file(lease, child.name)
    return files


def _encode_requests(config: ResolvedConfig, runtime: ModelRuntime, selections: StageStore) -> Iterator[bytes]:
    """Yield a line of JSON for each of `selections` that has no error."""
    generator = OpenAIGenerator(config)
    params = SamplingParams.from_config(config, runtime)
    for table in selections.read_tables(["id", "prompt", "messages", "error"]):
        for record in table.to_pylist():
            if record["error"]:
                continue
            selection = Selection.from_record(record)
            request = {
                "custom_id": str(record["id"]),
                "method": "POST",
                "url": f"/v1{generator.endpoint_path}",
                "body": generator.build_request_body(selection, params),
            }
            yield f"{json.dumps(request)}\n".encode()


def _split_into_files(requests: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the contents of as few files as hold `requests` within the limits, and always at least one."""
    file_requests: list[bytes] = []
    byte_count = 0
    for request in requests:
        is_full = len(file_requests) == MAX_REQUESTS_PER_FILE or byte_count + len(request) > MAX_BYTES_PER_FILE
        if file_requests and is_full:
            yield b"".join(file_requests)
            file_requests = []
            byte_count = 0
        file_requests.append(request)
        byte_count += len(request)
    yield b"".join(file_requests)
