"""Which of the engine's optimisations a model supports, decided from its transformers config."""

from typing import Any

# In these architectures tokens interact only through the attention interface, so a batch can be a prefix tree. The
# tests compare each of them with an unoptimised forward pass.
TREE_ATTENTION_ARCHITECTURES = {"llama", "qwen2", "qwen3", "phi", "phi3", "mistral", "gpt2"}
LLAMA_FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


def is_llama_family(config: Any) -> bool:
    """Return whether `LlamaRunner` can run the model that `config` describes."""
    is_quantized = bool(getattr(config, "quantization_config", None))
    return config.model_type in LLAMA_FAMILY and config.hidden_act == "silu" and not is_quantized


def supports_prefix_cache(config: Any) -> bool:
    """Return whether keys and values from one forward pass of the model with `config` are valid in another."""
    return config.model_type in TREE_ATTENTION_ARCHITECTURES and not get_long_rope_threshold(config)


def get_long_rope_threshold(config: Any) -> int:
    """Return the sequence length above which LongRoPE switches frequencies, or 0 if `config` does not use LongRoPE."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") != "longrope":
        return 0
    return rope_parameters["original_max_position_embeddings"]
