"""Small models for the tests, and unoptimised reference implementations of what the engine computes."""

import copy
from functools import cache
from itertools import pairwise

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, named in SHOTCALLER_TEST_GPU")

TURNS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
)
THINKING_TEMPLATE = TURNS_TEMPLATE + "assistant{{ '@' if enable_thinking else '<think></think>\n\n' }}"
ALWAYS_THINKING_TEMPLATE = TURNS_TEMPLATE + "assistant{{ '<think>\n' }}"

_BASE = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": 512}
_MULTI_QUERY = {**_BASE, "intermediate_size": 96, "num_key_value_heads": 1}
_GROUPED_QUERY = {**_MULTI_QUERY, "num_attention_heads": 4, "num_key_value_heads": 2}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
_GPT_NEO = {"num_layers": 2, "num_hidden_layers": 2, "window_size": 6, "attention_types": [[["global", "local"], 1]]}

# Each architecture's `model_type` and config values.
CONFIGS = {
    "llama": ("llama", {**_GROUPED_QUERY, "head_dim": 32}),
    "llama-biases": ("llama", {**_GROUPED_QUERY, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", _GROUPED_QUERY),
    "qwen2-window": (
        "qwen2",
        {**_GROUPED_QUERY, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {**_GROUPED_QUERY, "head_dim": 8}),
    "phi": ("phi", {**_BASE, "intermediate_size": 96}),
    "phi3": ("phi3", {**_GROUPED_QUERY, "sliding_window": 9}),
    "phi3-longrope": (
        "phi3",
        {**_GROUPED_QUERY, "original_max_position_embeddings": 40, "rope_parameters": _LONG_ROPE},
    ),
    "mistral": ("mistral", _MULTI_QUERY),
    "mistral-window": ("mistral", {**_GROUPED_QUERY, "sliding_window": 5}),
    "gpt2": ("gpt2", {**_BASE, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neo": ("gpt_neo", {**_BASE, **_GPT_NEO}),
    "mpt": ("mpt", {"d_model": 64, "n_heads": 2, "n_layers": 3, "max_seq_len": 512}),
    "gpt_neox": ("gpt_neox", {**_BASE, "intermediate_size": 96}),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 3, "n_head": 2}),
    "opt": ("opt", {**_BASE, "ffn_dim": 96, "init_std": 0.2}),
    "gemma2": ("gemma2", {**_GROUPED_QUERY, "head_dim": 16, "sliding_window": 6, "final_logit_softcapping": 2.0}),
}


def build_random_model(architecture, seed=0, vocab_size=100, randomize_norms=False, **config_overrides):
    """Build a small model with random weights. `architecture` is a key of `CONFIGS`.

    With `randomize_norms`, norm weights and biases are random too, so that omitting one changes the output.
    """
    model_type, config_values = CONFIGS[architecture]
    token_values = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config_values = {**config_values, **token_values, "initializer_range": 0.2, **config_overrides}
    config = AutoConfig.for_model(model_type, **config_values)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    if randomize_norms:
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


@cache
def _load_default_tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def save_model(model, directory, tokenizer=None):
    """Save `model` with `tokenizer`, by default SmolLM2's, and return `directory` as a string."""
    model.save_pretrained(directory)
    if tokenizer is None:
        tokenizer = _load_default_tokenizer()
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_scripted_model(script, directory, chat_template=None):
    """Save a Llama that predicts each token of `script` after the previous one, and return its path."""
    tokenizer = copy.deepcopy(_load_default_tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = chat_template
    token_ids = [token_id for text in script for token_id in tokenizer.encode(text)]
    assert len(token_ids) == len(script), "each text must be one token"
    assert len(set(token_ids[:-1])) == len(script) - 1, "a token can have only one successor"

    model = build_random_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.lm_head.weight.zero_()
    for token_id, next_token_id in pairwise(token_ids):
        model.lm_head.weight[next_token_id] = 10 * model.model.embed_tokens.weight[token_id]
    return save_model(model, directory, tokenizer)


def load_reference_model(name):
    """Return the float32 transformers model `name` and its tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(name)


def compute_reference_entropy(model, token_ids):
    """Return the entropy of the token after `token_ids`, from one transformers forward pass."""
    logits = model(torch.tensor(token_ids).long()[None], logits_to_keep=1).logits[0, -1].double()
    return float(torch.distributions.Categorical(logits=logits).entropy())


def compute_reference_log_likelihood(model, prompt, continuation):
    """Return the log probability of the token ids `continuation` after `prompt`."""
    input_ids = torch.tensor([*prompt, *continuation[:-1]]).long()[None]
    logits = model(input_ids, logits_to_keep=len(continuation)).logits[0, -len(continuation) :]
    log_probabilities = logits.double().log_softmax(-1)
    return sum(float(log_probabilities[position, token_id]) for position, token_id in enumerate(continuation))


def generate_reference_tokens(model, token_ids, new_token_count):
    """Return the `new_token_count` tokens that greedy decoding, with no KV cache, appends to `token_ids`."""
    token_ids = list(token_ids)
    for _ in range(new_token_count):
        logits = model(torch.tensor([token_ids]), logits_to_keep=1).logits[0, -1]
        token_ids.append(int(logits.argmax()))
    return token_ids[-new_token_count:]
