"""The configuration of a job after every default has been resolved. It holds no pool and no loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

from shotcaller.config.components import validate_plugin
from shotcaller.config.retriever_specs import RetrieverSpec, get_retriever_spec
from shotcaller.config.settings import AUTO, COMPARED_SETTINGS, Settings
from shotcaller.config.variants import AUTO_RETRIEVERS, REGRESSION, MethodVariant
from shotcaller.hashing import hash_values
from shotcaller.storage import Location

if TYPE_CHECKING:
    from shotcaller.data.pool import Pool
    from shotcaller.engine.checkpoint import Checkpoint
    from shotcaller.engine.hardware import Hardware
    from shotcaller.engine.labels import LabelSet
    from shotcaller.engine.revision import ModelRevision
    from shotcaller.plugins import Plugin
    from shotcaller.prompts.task import Task
    from shotcaller.prompts.tokenizer import Tokenizer

DERIVED_SETTINGS = ("max_new_tokens", "stop")  # by default, from the pool's answers, the grader and the generator


@dataclass(frozen=True, kw_only=True)
class GeneratorSpec:
    """What answers the prompts, if that is not the selecting model: another checkpoint, a server or a plugin."""

    name: str
    uses_chat: bool  # it receives the messages, not the plain prompt
    checkpoint: Checkpoint | None = None
    base_url: str | None = None  # from the setting, or from the driver's OPENAI_BASE_URL
    shares_tokenizer: bool = False  # the server runs the selecting model, so its control tokens are known
    plugin: Plugin | None = None

    def check_text(self, tokenizer: Tokenizer, *texts: str) -> str | None:
        """Return why `texts` cannot be sent: a server would read a control token in them as that token."""
        token = tokenizer.find_control_token("\n".join(texts)) if self.shares_tokenizer else None
        if token:
            return f"it holds {token!r}, which the server would read as a control token of {self.name}"
        return None


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """The sentence encoder: a pretrained `revision` or a user's `plugin`."""

    name: str
    fingerprint: str
    revision: ModelRevision | None = None
    plugin: Plugin | None = None
    version: int = 0  # distinguishes plugins that have the same fingerprint and return different vectors


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """The settings, and what follows from them, the pool and the model. Workers receive it pickled."""

    settings: Settings  # without unresolved defaults
    checkpoint: Checkpoint
    task: Task
    hardware: Hardware  # of a worker
    reserved_output_tokens: int  # the part of the context that a prompt may not use
    answer_prefix_ids: list[int]  # the tokens that start every answer; a search appends them to its prompts
    labels: LabelSet | None  # if the model scores them
    classes: list[str]  # the pool's distinct answers if they are a few labels, and empty for free text
    variants: list[MethodVariant]
    seed_count: int | None  # None if the job is not a comparison
    generator_spec: GeneratorSpec | None = None
    encoder_spec: EncoderSpec | None = None
    merges_system_message: bool = False  # into the first user message, since a chat template would ignore it
    derived_settings: tuple[str, ...] = ()  # those of DERIVED_SETTINGS that neither the user nor the task set
    notices: tuple[str, ...] = ()  # for the user, about how the inputs were interpreted

    def replace_settings(self, **changes: Any) -> Self:
        """Return a copy whose settings have `changes` applied."""
        return replace(self, settings=self.settings.replace(**changes))

    def apply_variant(self, variant: MethodVariant) -> Self:
        """Return the configuration of a job that runs only `variant`."""
        settings = variant.apply_to(self.settings)
        answer_prefix_ids = self.answer_prefix_ids if settings.searches_orders else []
        return replace(
            self, settings=settings, variants=[variant], seed_count=None, answer_prefix_ids=answer_prefix_ids
        )

    def apply_auto_choice(self, evidence: Mapping[str, Any]) -> Self:
        """Return a copy in which the method that `evidence` names replaces `auto`."""
        choice = {name: evidence[name] for name in COMPARED_SETTINGS}
        variants = [replace(variant, **choice) if variant.select == AUTO else variant for variant in self.variants]
        return replace(self, variants=variants)

    def validate_evaluation(self) -> None:
        """Check what only generating and grading use: the server, and the user's generator and grader, which load."""
        self.settings.validate_server_confirmed()
        self.settings.validate_not_redacted()
        if self.generator_spec and self.generator_spec.plugin:
            validate_plugin(self.generator_spec.plugin)
        self.task.grader.load_function()

    def count_permutations(self, pool: Pool) -> int:
        """Return the maximum number of prompts that one query needs with `pool`."""
        return self.settings.count_permutations(pool.max_group_size)

    def get_selection_inputs(self, pool: Pool) -> dict[str, Any]:
        """Return everything that a query's selection from `pool` depends on. The keys are part of the run format."""
        encoder = self.encoder_spec
        models = [self.checkpoint, encoder and encoder.revision, self.generator_spec and self.generator_spec.checkpoint]
        # Only a local directory has a content hash. It has its own key, which runs of earlier releases lack.
        fingerprints = [model.fingerprint.partition("-") for model in models if model]
        content_hashes = [content_hash for _, _, content_hash in fingerprints if content_hash]
        sample = ([("a", "b"), ("c", "d")], "e", "f")
        inputs = self.settings.get_stage_settings("selection") | {
            "model files": " ".join(version for version, _, _ in fingerprints),
            "prompt format": hash_values(self.task.format_prompt(*sample), self.task.build_messages(*sample)),
            "room for the output": self.reserved_output_tokens,
            "pool": pool.digest,
        }
        if content_hashes:
            inputs["the content of the model files"] = " ".join(content_hashes)
        if self.merges_system_message:
            inputs["prompt format"] = hash_values(inputs["prompt format"], "merged system message")
        if self.settings.date is None:
            del inputs["date"]
        if encoder and encoder.plugin:
            inputs["the encoder's code or state"] = encoder.fingerprint
        retrievers = [self.settings.plugins.get(("select", variant.select)) for variant in self.variants]
        if any(retrievers):
            inputs["the retriever's code or state"] = hash_values(
                [plugin.fingerprint for plugin in retrievers if plugin]
            )
        return inputs

    @property
    def context(self) -> int:
        """The token budget of a prompt plus its output."""
        return cast(int, self.settings.context)

    @property
    def max_new_tokens(self) -> int:
        """The maximum length of an output."""
        return cast(int, self.settings.max_new_tokens)

    @property
    def prompt_budget(self) -> int:
        """The maximum length of a prompt, in tokens."""
        max_label_length = self.labels.max_label_length if self.labels else 0
        return self.context - max(self.reserved_output_tokens, max_label_length) - len(self.answer_prefix_ids)

    @property
    def stops(self) -> list[str]:
        """The stop strings."""
        return list(self.settings.stop or ())

    @property
    def index_root(self) -> Location:
        """The directory of the stored embeddings and trained retrievers."""
        return Location.parse(cast(str, self.settings.index))

    @property
    def index_memory_bytes(self) -> float:
        """The memory that a worker may fill with embeddings."""
        if self.settings.index_memory is not None:
            return self.settings.index_memory * 2**30
        return self.hardware.estimate_index_memory(self.checkpoint.weight_bytes, self.checkpoint.gpu_count)

    @property
    def auto_variant(self) -> MethodVariant | None:
        """The variant whose method is still to be chosen."""
        return next((variant for variant in self.variants if variant.select == AUTO), None)

    @property
    def seeded_variants(self) -> list[MethodVariant]:
        """Each variant, once for each seed that can change its results."""
        seeded: list[MethodVariant] = []
        for variant in self.variants:
            seed_count = self.seed_count if self.seed_count and variant.depends_on_seed(self.settings) else 1
            seeded.extend(replace(variant, seed=variant.seed + offset) for offset in range(seed_count))
        return seeded

    @property
    def trained_variants(self) -> list[MethodVariant]:
        """The seeded variants whose retrievers need training."""
        return [variant for variant in self.seeded_variants if variant.is_trained and self.settings.shots]

    @property
    def retriever_specs(self) -> list[RetrieverSpec]:
        """The specs of the retrievers that the variants use, including those that `auto` compares."""
        selects: list[str] = []
        for variant in self.variants:
            if self.settings.shots or variant.title == REGRESSION:
                selects.extend(AUTO_RETRIEVERS if variant.select == AUTO else [variant.select])
        return [get_retriever_spec(select) for select in selects]

    @property
    def embedding_types(self) -> list[str]:
        """The embeddings of the pool that the retrievers read."""
        names = dict.fromkeys(name for spec in self.retriever_specs for name in spec.embedding_types)
        if self.classes:  # labels are one-hot encoded
            names.pop("answers", None)
        return list(names)

    @property
    def generator_checkpoint(self) -> Checkpoint:
        """The weights that generate, unless a server or a plugin does."""
        return (self.generator_spec and self.generator_spec.checkpoint) or self.checkpoint

    @property
    def shares_engine(self) -> bool:
        """Whether the engine that scores can also generate."""
        return self.checkpoint.supports_prefix_cache and not self.checkpoint.uses_fp8 and not self.generator_spec
