"""Small Transformers trained from scratch, with and without the causal mask, for each positional encoding."""

import hashlib
from collections import Counter
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from shotcaller.data.readers import read_records
from shotcaller.errors import ConfigError, ShotcallerError
from shotcaller.execution.stage import Record
from shotcaller.studies.base import PlotFunction, Study
from shotcaller.studies.importance import average_chunks, summarize_chunks
from shotcaller.studies.jacobians import estimate_token_norms
from shotcaller.studies.options import StudyOptions
from shotcaller.studies.plotting import label_axes
from shotcaller.studies.runner import StudyRunner

POSITIONAL_ENCODINGS = ("sinusoidal", "rotary", "learned", "none")
VARIANTS = list(product(POSITIONAL_ENCODINGS, (True, False)))  # (encoding, is_causal)
HEAD_COUNT = 12
MLP_RATIO = 8 / 3  # 2,048 at the paper's width of 768
VOCABULARY_RATIO = 44  # words per embedding dimension; at the paper's width, it covers all 33,278 of WikiText-2
SEQUENCE_LENGTH = 100
BATCH_SIZE = 16
LEARNING_RATE = 0.5
MAX_GRADIENT_NORM = 0.5
AVERAGED_LOSS_STEPS = 20
DEFAULT_PROMPT_COUNT = 100


class MasksStudy(Study):
    """Whether the first tokens' importance comes from the causal mask or from the positional encoding."""

    uses_pool: ClassVar[bool] = False

    def collect_records(self, runner: StudyRunner) -> list[Record]:
        """Train each of `VARIANTS`, and return a record for each."""
        options = runner.options
        settings = runner.settings
        if not options.text:
            raise ConfigError("text", "is required: this study trains on the words of that file")
        if options.width % (2 * HEAD_COUNT):
            raise ConfigError("width", f"must be a multiple of {2 * HEAD_COUNT}, got {options.width}")
        token_ids = _tokenize_file(options.text, VOCABULARY_RATIO * options.width)
        run_trial = partial(_run_variant, token_ids, options, settings.seed, settings.limit or DEFAULT_PROMPT_COUNT)
        data_hash = f"{hashlib.blake2b(token_ids.data).hexdigest()} {settings.limit}"
        return runner.run_trials("variants", run_trial, len(VARIANTS), data_hash)

    def build_table(self, records: list[Record]) -> list[Record]:
        """Return a row for each variant in `records`."""
        return [
            {key: record[key] for key in ("encoding", "causal", "loss")} | summarize_chunks(np.array(record["chunks"]))
            for record in records
        ]

    def get_plots(self) -> dict[str, PlotFunction]:
        """Return a plot for each positional encoding, which compares it with none."""
        encodings = [encoding for encoding in POSITIONAL_ENCODINGS if encoding != "none"]
        return {f"masks-{encoding}": partial(_plot_encoding, encoding) for encoding in encodings}


class TransformerBlock(nn.Module):
    """A post-norm Transformer layer."""

    def __init__(self, width: int, *, is_causal: bool, uses_rotary: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.uses_rotary = uses_rotary
        self.qkv_projection = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        mlp_width = round(MLP_RATIO * width)
        self.mlp = nn.Sequential(nn.Linear(width, mlp_width), nn.ReLU(), nn.Linear(mlp_width, width))
        self.mlp_norm = nn.LayerNorm(width)

    def forward(self, states: Tensor) -> Tensor:
        """Transform the [batch, tokens, width] `states`."""
        query, key, value = self.qkv_projection(states).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        if self.uses_rotary:
            query = _apply_rotary_encoding(query)
            key = _apply_rotary_encoding(key)
        attention_output = scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        states = self.attention_norm(states + self.output_projection(attention_output.transpose(1, 2).flatten(2)))
        return self.mlp_norm(states + self.mlp(states))


class Transformer(nn.Module):
    """A language model with `depth` layers, and the positional `encoding`."""

    def __init__(self, vocabulary_size: int, depth: int, width: int, encoding: str, *, is_causal: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.head = nn.Linear(width, vocabulary_size)
        if encoding == "learned":
            positions = torch.randn(SEQUENCE_LENGTH, width)
        elif encoding == "sinusoidal":
            positions = _compute_sinusoids(SEQUENCE_LENGTH, width)
        else:
            positions = torch.zeros(SEQUENCE_LENGTH, width)
        self.position_embeddings = nn.Parameter(positions, requires_grad=encoding == "learned")
        blocks = [TransformerBlock(width, is_causal=is_causal, uses_rotary=encoding == "rotary") for _ in range(depth)]
        self.blocks = nn.Sequential(*blocks)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the final hidden states for the [batch, tokens, width] `embeddings`."""
        return self.blocks(embeddings + self.position_embeddings[: embeddings.shape[1]])


def _compute_sinusoids(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _apply_rotary_encoding(heads: Tensor) -> Tensor:
    sin, cos = _compute_sinusoids(*heads.shape[2:]).to(heads).chunk(2, dim=1)
    first_half, second_half = heads.chunk(2, dim=-1)
    return torch.cat([first_half * cos - second_half * sin, first_half * sin + second_half * cos], dim=-1)


def _tokenize_file(path: str, max_vocabulary_size: int) -> np.ndarray:
    """Return the id of each word in `path`: its frequency rank, or 0 beyond `max_vocabulary_size`."""
    words = [word for record in read_records(path) for value in record.values() for word in str(value).split()]
    if len(words) <= SEQUENCE_LENGTH:
        raise ShotcallerError(f"{path} has {len(words)} words, and training needs more than {SEQUENCE_LENGTH}.")
    most_common = Counter(words).most_common(max_vocabulary_size)
    vocabulary = {word: rank for rank, (word, _) in enumerate(most_common, start=1)}
    return np.array([vocabulary.get(word, 0) for word in words])


def _run_variant(
    token_ids: np.ndarray, options: StudyOptions, seed: int, prompt_count: int, variant_index: int, device: str
) -> Record:
    """Train one variant, and measure it on prompts of 50 to 100 random words that are the same for every variant."""
    encoding, is_causal = VARIANTS[variant_index]
    vocabulary_size = int(token_ids.max()) + 1
    torch.manual_seed(seed)
    rng = np.random.default_rng(abs(seed))
    model = Transformer(vocabulary_size, options.depth, options.width, encoding, is_causal=is_causal).to(device)
    losses = _train_model(model, torch.tensor(token_ids, device=device), options.steps, rng)

    model.requires_grad_(False)
    chunks = []
    for length in rng.integers(SEQUENCE_LENGTH // 2, SEQUENCE_LENGTH + 1, prompt_count):
        inputs = model.embedding(torch.from_numpy(rng.integers(vocabulary_size, size=length)).to(device))
        token_norms = estimate_token_norms(lambda batch: model(batch)[:, -1], inputs, options.probes)
        chunks.append(average_chunks(token_norms))
    return {
        "encoding": encoding,
        "causal": is_causal,
        "loss": np.mean(losses[-AVERAGED_LOSS_STEPS:]),
        "chunks": np.mean(chunks, axis=0).tolist(),
    }


def _train_model(model: Transformer, token_ids: Tensor, step_count: int, rng: np.random.Generator) -> list[float]:
    """Train `model` on next-token prediction, and return the loss of each step."""
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    losses = []
    for _ in range(step_count):
        starts = rng.integers(len(token_ids) - SEQUENCE_LENGTH, size=(BATCH_SIZE, 1))
        batch = token_ids[starts + np.arange(SEQUENCE_LENGTH + 1)]
        logits = model.head(model(model.embedding(batch[:, :-1])))
        loss = cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        losses.append(loss.item())
    return losses


def _plot_encoding(encoding: str, axes: Axes, records: list[Record]) -> None:
    colors = {encoding: "C0", "none": "C1"}
    for record in records:
        if record["encoding"] not in colors:
            continue
        style = "o-" if record["causal"] else "s--"
        mask_name = "causal mask" if record["causal"] else "no mask"
        axes.plot(record["chunks"], style, color=colors[record["encoding"]], label=f"{record['encoding']}, {mask_name}")
    axes.set_title(f"{encoding} positions, against none", fontsize="medium")
    label_axes(axes, "tenth of the prompt", "Jacobian norm")
