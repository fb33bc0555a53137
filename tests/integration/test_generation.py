"""Local generation against a reference decoding loop, for every architecture, and with a second model."""

import re
from pathlib import Path

import pytest
from support import data, models
from support.commands import run_job
from transformers import AutoTokenizer

from shotcaller import Selector
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.generators.base import Completion, SamplingParams
from shotcaller.generators.registry import load_local_generator
from shotcaller.resolve import resolve_config
from shotcaller.runtime import ModelRuntime

VOCABULARY_SIZE = 8192  # a part of the tokenizer's, since the logits dominate the cost of a tiny model


@pytest.fixture(scope="module")
def tokenizer(tiny_model_path):
    return Checkpoint.inspect(tiny_model_path).load_tokenizer()


@pytest.mark.parametrize("architecture", [name for name in models.CONFIGS if "longrope" not in name])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=models.requires_gpu)])
def test_batched_generation_equals_the_reference_loop(architecture, device, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("shotcaller.generators.kv_cache.GROWTH_TOKEN_COUNT", 3)
    # Saving and loading the same tokenizer for each architecture would take longer than the rest of the test.
    monkeypatch.setattr(Checkpoint, "load_tokenizer", lambda _: tokenizer)
    model = models.build_random_model(architecture, vocab_size=VOCABULARY_SIZE)
    model.generation_config.repetition_penalty = 5.0  # the checkpoint's generation config must be ignored
    model.save_pretrained(tmp_path)
    texts = ["a b c d e f g h " + text for text in data.make_inputs(6)]
    prompts = [(token_ids % VOCABULARY_SIZE).tolist() for token_ids in tokenizer.encode_texts(texts)]
    expected_outputs = [
        tokenizer.decode_tokens(models.generate_reference_tokens(model, prompt, 12)) for prompt in prompts
    ]
    generator = load_local_generator(Checkpoint.inspect(str(tmp_path), device))

    completions = generator.complete_prompts(prompts, SamplingParams(max_new_tokens=12))
    assert completions == [Completion(output, "length", 12) for output in expected_outputs]

    # With these stop strings, rows finish at different steps and the others continue without them.
    stops = [expected_outputs[0][3:9], expected_outputs[1][15:21], expected_outputs[2][30:36]]
    stop_pattern = "|".join(re.escape(stop) for stop in stops)
    completions = generator.complete_prompts(prompts, SamplingParams(max_new_tokens=12, stops=stops))
    assert [completion.output for completion in completions] == [
        re.split(stop_pattern, output)[0] for output in expected_outputs
    ]
    assert len({completion.output_token_count for completion in completions}) > 1


def test_multiline_answer_stops_at_the_next_input(tmp_path):
    model_path = models.save_scripted_model([":", " SELECT", " a", "\n", "FROM", " t", "\n\n", "Input", ":"], tmp_path)
    settings = Settings.from_keywords({"model": model_path, "shots": 0})
    runtime = ModelRuntime()
    config, _ = resolve_config(
        settings, read_pool(data.convert_pairs(("all of b", "SELECT b\nFROM u")), settings), runtime
    )
    (prompt,) = runtime.get_prompt_builder(config).encode_prompts([([], "all of a")])

    generator = load_local_generator(config.checkpoint)
    (completion,) = generator.complete_prompts([prompt.tolist()], SamplingParams.from_config(config, runtime))

    assert (completion.output.strip(), completion.finish_reason) == ("SELECT a\nFROM t", "stop")


def test_second_local_model_generates_with_its_own_tokenizer_and_context(job_flags, tmp_path, tiny_model_path):
    tokenizer = AutoTokenizer.from_pretrained(models.GPT2)
    model = models.build_random_model("gpt2", vocab_size=len(tokenizer), max_position_embeddings=64)
    generator_path = models.save_model(model, tmp_path / "generator", tokenizer)
    # GPT-2 uses a token for each space of an indent, and SmolLM2 one token for all of them.
    pool = [record | {"input": "a" + " " * 9 + record["input"]} for record in data.make_records(9)]
    settings = {
        "model": tiny_model_path,
        "select": "bm25",
        "order": "first",
        "candidates": 3,
        "max_new_tokens": 3,
        "stop": "zzz",
    }
    assert not Selector(pool, **settings, context=64).select(["apple"])[0].dropped_ids
    data.write_csv(Path(job_flags["pool"]), pool)
    data.write_csv(Path(job_flags["queries"]), data.convert_pairs(("apple", "red")))

    (result,), _ = run_job("run", **job_flags | settings, generator=generator_path)

    prompt_ids = tokenizer.encode(result["prompt"])
    assert result["dropped_ids"]
    assert result["prompt_tokens"] == len(prompt_ids) <= 61
    assert result["output"] == tokenizer.decode(models.generate_reference_tokens(model, prompt_ids, 3))
