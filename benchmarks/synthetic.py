"""Random models and generated rows, for benchmarks that do not depend on what a model has learned."""

import csv
import itertools
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    BertModel,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

WORDS = ["".join(letters) for letters in itertools.product("bdgklmnst", "aeo")]
LLAMA_8B_CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def save_tiny_model(directory: Path, hidden_size: int = 32) -> Path:
    """Save a two-layer Llama of `hidden_size` to `directory`, unless that exists, and return `directory`."""
    if directory.exists():
        return directory
    corpus = ["Input: Output:\n\n " + " ".join(WORDS)]
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2").train_new_from_iterator(corpus, 512)
    config = LlamaConfig(
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=len(tokenizer),
        max_position_embeddings=16384,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_llama_8b_shape(directory: Path) -> Path:
    """Save random weights in Llama-3.1-8B's shape to `directory`, without downloading anything, and return it."""
    if directory.exists():
        return directory
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_8B_CONFIG), dtype=torch.bfloat16)
        model.save_pretrained(directory)
    _build_word_tokenizer().save_pretrained(directory)
    return directory


def save_tiny_encoder(directory: Path) -> Path:
    """Save a one-layer BERT to `directory`, and return `directory`."""
    config = BertConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=64)
    torch.manual_seed(0)
    BertModel(config).save_pretrained(directory)
    _build_word_tokenizer().save_pretrained(directory)
    return directory


def write_rows(path: Path, count: int, seed: int, word_range: tuple[int, int] = (10, 20)) -> Path:
    """Write `count` CSV rows to `path`, unless it exists, and return `path`.

    The number of words in an input is drawn from `word_range`, and an answer has one word.
    """
    if path.exists():
        return path
    generator = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["input", "output"])
        for _ in range(count):
            words = generator.choices(WORDS, k=generator.randint(*word_range))
            writer.writerow([" ".join(words), generator.choice(WORDS[:5])])
    return path


def _build_word_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: token_id for token_id, word in enumerate(["?", "Input", "Output", ":", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="?")
