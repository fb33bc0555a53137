"""Describes what each stage's output depends on, so that a later attempt can tell whether it may resume that output.

The keys and values are part of the run format. Only the keys that two attempts share are compared, so renaming a key
silently disables its check. Error messages show the keys to users.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.copies import COPY_VERSION, COPY_VERSION_KEY
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.hashing import hash_values
from shotcaller.orders.criteria import BOUNDS

type Inputs = dict[str, Any]

GRADED_FILE_KEY = "graded file"  # marks the results of `shotcaller grade`
AUTO_GENERATION_SETTINGS = ("temperature", "stop", "generator", "base_url", "extra_body")


def build_run_inputs(config: ResolvedConfig, pool: Pool, queries: ExampleStore) -> Inputs:
    """Return everything that the graded results for `queries` depend on."""
    return build_selection_inputs(config, pool, queries) | build_generation_inputs(config, pool, queries)


def build_selection_inputs(config: ResolvedConfig, pool: Pool, queries: ExampleStore) -> Inputs:
    """Return everything that the selections for `queries` depend on and that is known before `pool` is encoded."""
    query_values = ((query.id, *query.query_parts, query.match, query.group, query.error) for query in queries)
    variant_values = [list(variant.to_manifest().values()) for variant in config.variants]
    inputs = config.get_selection_inputs(pool)
    inputs["queries"] = _hash_stream(query_values)
    inputs[COPY_VERSION_KEY] = COPY_VERSION
    inputs["the methods compared"] = hash_values(variant_values, config.seed_count)
    if config.seed_count:
        # The temperature decides which methods run once for each seed.
        inputs["temperature"] = config.settings.temperature
    if config.settings.likelihood:
        inputs |= _build_gold_inputs(queries)
    if config.auto_variant:
        inputs |= _build_auto_inputs(config, pool)
    return inputs


def build_encoding_inputs(config: ResolvedConfig, unencoded_indices: Iterable[int]) -> Inputs:
    """Return the inputs of selection that are known only after encoding, which failed for `unencoded_indices`."""
    inputs: Inputs = {"the rows that could be encoded": hash_values(sorted(unencoded_indices))}
    if config.encoder_spec and config.encoder_spec.plugin:
        inputs["the encoder's version"] = config.encoder_spec.version
    return inputs


def build_auto_choice_inputs(evidence: dict[str, Any]) -> Inputs:
    """Return the input of selection that names the method that `evidence` says auto chose."""
    return {"what auto chose": evidence["name"]}


def build_generation_inputs(config: ResolvedConfig, pool: Pool, queries: ExampleStore) -> Inputs:
    """Return everything that the results for `queries` depend on, other than their selections."""
    inputs = config.settings.get_stage_settings("generation")
    inputs |= _build_generator_inputs(config, pool)
    inputs |= _build_gold_inputs(queries)
    inputs["whether the generator is given a chat"] = config.generator_spec and config.generator_spec.uses_chat
    if any(variant.criterion in BOUNDS for variant in config.variants):
        # A bound stores only the output that the grader preferred, so another grader cannot regrade it.
        records_hash = _hash_stream(query.record_json for query in queries)
        inputs["the grader that a bound chose by"] = hash_values(config.task.grader.fingerprint, records_hash)
    return inputs


def _build_auto_inputs(config: ResolvedConfig, pool: Pool) -> Inputs:
    """Return the generation and grading inputs of auto, which chooses by generating answers for rows of `pool`."""
    inputs = _build_generator_inputs(config, pool)
    generation_settings = config.settings.get_stage_settings("generation")
    inputs |= {name: generation_settings[name] for name in AUTO_GENERATION_SETTINGS}
    answers_hash = _hash_stream((example.gold, example.record_json) for example in pool)
    inputs["the grader that auto chose by"] = hash_values(config.task.grader.fingerprint, answers_hash)
    return inputs


def _build_generator_inputs(config: ResolvedConfig, pool: Pool) -> Inputs:
    """Return what identifies the generator beyond the settings: a server's address, or a user's code and its input."""
    spec = config.generator_spec
    environment_url = spec.base_url if spec and not config.settings.base_url else None
    # An address from the environment may contain credentials, so only its hash is stored.
    inputs: Inputs = {"OPENAI_BASE_URL": environment_url and hash_values(environment_url.rstrip("/"))}
    if spec and spec.plugin:
        inputs["the generator's code or state"] = spec.plugin.fingerprint
        inputs["the pool's columns that the generator receives"] = _hash_stream(example.record for example in pool)
    return inputs


def _build_gold_inputs(queries: ExampleStore) -> Inputs:
    return {"gold answers": _hash_stream((query.output, query.gold) for query in queries)}


def _hash_stream(values: Iterable[Any]) -> str:
    """Hash `values` without holding them all in memory."""
    hasher = hashlib.blake2b(digest_size=16)
    for value in values:
        hasher.update(f"{value!a}\n".encode())
    return hasher.hexdigest()
