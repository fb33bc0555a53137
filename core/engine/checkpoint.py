"""A model's description, resolved once without loading weights so that every worker loads the same model.

PyTorch and transformers are imported on first use, so a process that only passes a `Checkpoint` on needs neither.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any, Self

from shotcaller.engine.architectures import TREE_ATTENTION_ARCHITECTURES, is_llama_family, supports_prefix_cache
from shotcaller.engine.revision import ModelRevision, build_load_error, resolve_revision
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.imports import pause_garbage_collection
from shotcaller.prompts.tokenizer import Tokenizer

# The context length of models whose config states none, such as ALiBi and state-space models.
DEFAULT_CONTEXT_LENGTH = 2048


@dataclass(frozen=True)
class Checkpoint:
    """One version of a decoder-only model, and the device and precision to load it with."""

    name: str
    revision: str | None  # The Hub commit, or None for a local directory.
    fingerprint: str
    device: str
    dtype: str
    model_type: str
    layer_count: int
    hidden_size: int
    context_length: int | None
    uses_fp8: bool  # Encoding and scoring use 8-bit matrix multiplication.
    supports_prefix_cache: bool
    trust_remote_code: bool = False  # The user allows the model's own code to run.
    uses_remote_code: bool = False  # It is allowed, and transformers lacks the class, which is otherwise preferred.
    gpu_count: int = 1  # The number of GPUs that share one copy of the model.

    @classmethod
    def inspect(
        cls,
        name: str,
        device: str = "cpu",
        dtype: str | None = None,
        *,
        fp8: bool = False,
        trust_remote_code: bool = False,
    ) -> Self:
        """Read and validate the config of the model `name`, a local directory or a Hub id.

        `dtype` defaults to the saved dtype if `device` is "cuda", and to float32 otherwise. `fp8` requests 8-bit matrix
        multiplication, and `trust_remote_code` allows the model's own code to run.
        """
        revision = resolve_revision(name)
        config, requires_remote_code = _load_config(revision, trust_remote_code)
        if not requires_remote_code:
            _validate_decoder_only(revision.name, config)
        if not dtype:
            saved_dtype = str(config.dtype or "float32").removeprefix("torch.")
            dtype = saved_dtype if device == "cuda" else "float32"
        if fp8:
            _validate_fp8(revision.name, config, device, dtype)

        text_config = config.get_text_config()
        max_positions = getattr(text_config, "max_position_embeddings", None)
        return cls(
            name=revision.name,
            revision=revision.revision,
            fingerprint=revision.fingerprint,
            device=device,
            dtype=dtype,
            model_type=config.model_type,
            layer_count=text_config.num_hidden_layers,
            hidden_size=text_config.hidden_size,
            context_length=max_positions or getattr(text_config, "max_seq_len", None),
            uses_fp8=fp8,
            supports_prefix_cache=supports_prefix_cache(config),
            trust_remote_code=trust_remote_code,
            uses_remote_code=trust_remote_code and requires_remote_code,
        )

    @property
    def supports_tree_attention(self) -> bool:
        """Whether the engine can pack this model's batches as prefix trees."""
        return self.model_type in TREE_ATTENTION_ARCHITECTURES

    @cached_property
    def parameter_count(self) -> int:
        """The number of parameters of the model."""
        return self.build_meta_model().num_parameters()

    @property
    def weight_bytes(self) -> int:
        """The size of the loaded weights, including their 8-bit copy if there is one."""
        import torch

        bytes_per_parameter = getattr(torch, self.dtype).itemsize
        if self.uses_fp8:
            bytes_per_parameter += 1
        return self.parameter_count * bytes_per_parameter

    def load_tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer. Checkpoints of the same files share one instance."""
        return _load_tokenizer(self._model_revision, self.trust_remote_code)

    def load_eos_token_ids(self, tokenizer: Tokenizer) -> list[int]:
        """Return every token that ends an output: that of `tokenizer`, and those in the generation config."""
        from transformers import GenerationConfig

        token_ids = [tokenizer.eos_token_id]
        with suppress(OSError):
            configured_ids = GenerationConfig.from_pretrained(self.name, revision=self.revision).eos_token_id
            if isinstance(configured_ids, list):
                token_ids.extend(configured_ids)
            else:
                token_ids.append(configured_ids)
        return sorted({token_id for token_id in token_ids if token_id is not None})

    def build_meta_model(self) -> Any:
        """Build the model's modules on the meta device, without weights."""
        _import_modeling_modules()
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        config = _load_pretrained(AutoConfig, self._model_revision, self.uses_remote_code)
        dtype = getattr(torch, self.dtype)
        with torch.device("meta"):
            try:
                return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=self.uses_remote_code)
            except Exception as error:  # A model's own code can raise anything.
                raise build_load_error(self.name, error) from None

    def load_model(self) -> Any:
        """Load the transformers model onto the device, frozen and in evaluation mode."""
        _import_modeling_modules()
        import torch
        import transformers

        from shotcaller.engine.memory import retain_freed_memory

        transformers.logging.disable_progress_bar()
        placement_options = self._plan_gpu_placement() if self.device == "cuda" else {}
        model, loading_info = _load_pretrained(
            transformers.AutoModelForCausalLM,
            self._model_revision,
            self.uses_remote_code,
            weights_only=True,
            use_kernels=False,  # The default downloads and runs code from the Hub, outside the resolved revision.
            dtype=self.dtype,
            output_loading_info=True,
            **placement_options,
        )
        # transformers initialises missing weights at random.
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise ShotcallerError(f"{self.name} lacks weights such as {missing_keys[0]}: name a whole language model.")
        if self.device == "cpu":
            retain_freed_memory()
        else:
            # transformers offloads the weights that do not fit to disk, which is too slow to be useful.
            if not all(parameter.is_cuda for parameter in model.parameters()):
                raise self._build_insufficient_memory_error()
            # cuDNN's attention builds a plan for every new shape, and the engine's shapes rarely repeat.
            torch.backends.cuda.enable_cudnn_sdp(False)
        return model.eval().requires_grad_(False)

    @property
    def _model_revision(self) -> ModelRevision:
        return ModelRevision(self.name, self.revision, self.fingerprint)

    def _plan_gpu_placement(self) -> dict[str, Any]:
        """Return the `from_pretrained` options that distribute the layers and load them directly onto the GPUs."""
        import torch

        from shotcaller.engine.memory import get_free_bytes

        if self.gpu_count == 1:
            gpu_indices = [torch.cuda.current_device()]
        elif self.gpu_count <= torch.cuda.device_count():
            gpu_indices = list(range(self.gpu_count))
        else:
            raise ShotcallerError(
                f"{self.name} is set to use {self.gpu_count} GPUs, but PyTorch sees {torch.cuda.device_count()}."
            )
        free_bytes = {index: get_free_bytes(torch.device("cuda", index)) for index in gpu_indices}
        if sum(free_bytes.values()) < self.weight_bytes:
            raise self._build_insufficient_memory_error()
        if self.gpu_count == 1:
            return {"device_map": gpu_indices[0]}
        return {"device_map": "balanced", "max_memory": free_bytes}

    def _build_insufficient_memory_error(self) -> ShotcallerError:
        return ShotcallerError(
            f"{self.name} takes {self.weight_bytes / 2**30:.0f} GiB in {self.dtype}, and does not fit in the free "
            f"memory of {self.gpu_count} GPU(s): raise {format_option('gpus_per_worker')}."
        )


@pause_garbage_collection()
def _import_modeling_modules() -> None:
    """Import what all architectures share. transformers would import it lazily, with the garbage collector running."""
    import_module("transformers.modeling_layers")
    import_module("transformers.modeling_utils")


@pause_garbage_collection()
def _load_config(model: ModelRevision, trust_remote_code: bool) -> tuple[Any, bool]:
    """Return the config of `model`, and whether only the model's own code defines its class."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    try:
        saved_config, _ = PreTrainedConfig.get_config_dict(model.name, revision=model.revision)
        is_built_in = saved_config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        requires_remote_code = not is_built_in and "AutoModelForCausalLM" in saved_config.get("auto_map", {})
        config = AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=trust_remote_code and requires_remote_code
        )
    except Exception as error:  # A model's own code can raise anything.
        raise build_load_error(model.name, error) from None
    return config, requires_remote_code


def _validate_decoder_only(name: str, config: Any) -> None:
    from transformers.models.auto import modeling_auto

    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not is_causal or is_masked or config.is_encoder_decoder:
        raise ShotcallerError(
            f"{name} is a {config.model_type} model: name a decoder-only one, such as a Llama, Qwen or GPT-2."
        )


def _validate_fp8(name: str, config: Any, device: str, dtype: str) -> None:
    option = format_option("fp8", True)
    if not is_llama_family(config):
        raise ShotcallerError(
            f"{option} needs a Llama, Mistral or Qwen model that is not quantised, and {name} is not."
        )
    if device == "cuda" and dtype != "bfloat16":
        raise ShotcallerError(f"On a GPU, {option} needs {format_option('dtype', 'bfloat16')}, got {dtype}.")


@lru_cache(maxsize=2)  # One for the model that selects, and one for the model that generates.
@pause_garbage_collection()
def _load_tokenizer(model: ModelRevision, trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    pretrained = _load_pretrained(AutoTokenizer, model, trust_remote_code)
    # Without tokenizer files, transformers builds an empty tokenizer instead of failing.
    if not hasattr(pretrained, "backend_tokenizer") or not pretrained.encode("a", add_special_tokens=False):
        raise ShotcallerError(f"{model.name} has no usable tokenizer: save one beside it, as tokenizer.json.")
    return Tokenizer(pretrained)


def _load_pretrained(auto_class: Any, model: ModelRevision, trust_remote_code: bool, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=trust_remote_code, **options
        )
    except Exception as error:  # safetensors and tokenizers raise the base Exception.
        raise build_load_error(model.name, error) from error
