"""Generation on vLLM."""

import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.memory import estimate_kv_cache_bytes
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.local import GeneratedTokens, LocalGenerator, derive_prompt_seed
from shotcaller.prompts.builder import PromptBuilder

# Each instance runs on one machine: it sends no usage statistics, and communicates only over loopback.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
CPU_ENVIRONMENT = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
MAX_CPU_SEQUENCES = 16
CPU_SPARE_TOKENS = 256  # of KV cache for each sequence
MAX_STOP_COUNT = 4  # vLLM's limit; further stop strings cut the finished output


class VllmGenerator(LocalGenerator):
    """Generates with vLLM, for sequences of up to `max_sequence_length` tokens, prompt and output together.

    That is the job's own length and not the model's, since a 128k context may not fit in memory beside the weights.
    """

    def __init__(
        self, checkpoint: Checkpoint, max_sequence_length: int, prompt_builder: PromptBuilder | None = None
    ) -> None:
        super().__init__(checkpoint, prompt_builder)
        device_options: dict[str, Any] = {}
        os.environ.update(ENVIRONMENT)
        if checkpoint.device == "cpu":
            os.environ.update(CPU_ENVIRONMENT)
            device_options = _build_cpu_options(checkpoint, max_sequence_length)
        import vllm  # it reads the environment when it is imported

        self._create_vllm_params = partial(
            vllm.SamplingParams, output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        )
        self._request_counter = itertools.count()
        self.engine = vllm.LLM(
            checkpoint.name,
            revision=checkpoint.revision,
            tokenizer_revision=checkpoint.revision,
            dtype=checkpoint.dtype,
            trust_remote_code=checkpoint.trust_remote_code,
            max_model_len=max_sequence_length,
            generation_config="vllm",  # the checkpoint's own may ask for sampling or a repetition penalty
            tensor_parallel_size=checkpoint.gpu_count,
            distributed_executor_backend="mp" if checkpoint.gpu_count > 1 else "uni",
            **device_options,
        ).llm_engine

    def _generate_tokens(self, prompts: Sequence[list[int]], params: SamplingParams) -> Iterator[GeneratedTokens]:
        stops = [] if params.starts_in_reasoning else params.stops[:MAX_STOP_COUNT]
        indices_by_request_id = {
            self._submit_request(prompt, params, stops): index for index, prompt in enumerate(prompts)
        }
        while indices_by_request_id:
            for result in self.engine.step():
                index = indices_by_request_id.pop(result.request_id)
                output = result.outputs[0]
                token_ids = list(output.token_ids)
                if isinstance(output.stop_reason, str) and not self._has_reached_stop(token_ids, params):
                    # vLLM matched a stop string where `find_stop` does not, such as in reasoning.
                    indices_by_request_id[self._submit_request(prompts[index], params, stops=[])] = index
                else:
                    yield index, token_ids

    def _submit_request(self, prompt: list[int], params: SamplingParams, stops: Sequence[str]) -> str:
        """Queue `prompt` with `stops` in place of the stop strings of `params`, and return the request's id."""
        vllm_params = self._create_vllm_params(
            max_tokens=params.max_new_tokens,
            temperature=params.temperature,
            seed=derive_prompt_seed(prompt, params) if params.temperature else None,
            stop=list(stops),
            stop_token_ids=self.eos_token_ids,
            skip_special_tokens=False,
        )
        request_id = str(next(self._request_counter))
        self.engine.add_request(request_id, {"prompt_token_ids": prompt}, vllm_params)
        return request_id


def _build_cpu_options(checkpoint: Checkpoint, max_sequence_length: int) -> dict[str, Any]:
    """Return vLLM's options for a CPU, where by default it takes most of the machine's memory for its KV cache."""
    token_count = MAX_CPU_SEQUENCES * (max_sequence_length + CPU_SPARE_TOKENS)
    return {
        "enforce_eager": True,
        "max_num_seqs": MAX_CPU_SEQUENCES,
        "kv_cache_memory_bytes": estimate_kv_cache_bytes(checkpoint.build_meta_model(), token_count),
    }
