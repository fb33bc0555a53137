"""Generation with local models: stop strings, sampling, overflow and out-of-memory recovery."""

from collections import Counter

import pytest
import torch
from support import data

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.generators.base import Completion, Failure, SamplingParams
from shotcaller.generators.batched import add_gumbel_noise
from shotcaller.generators.kv_cache import DecodingCache
from shotcaller.generators.registry import load_local_generator
from shotcaller.pipeline.query_state import MODEL_FAILED
from shotcaller.pipeline.selection import Selection


@pytest.fixture(scope="module")
def tiny_generator(tiny_model_path):
    return load_local_generator(Checkpoint.inspect(tiny_model_path))


def encode_prompts(generator, prompts):
    return [token_ids.tolist() for token_ids in generator.tokenizer.encode_escaped(prompts, add_bos=False)]


def generate_outcomes(generator, prompts, **params):
    return generator.complete_prompts(encode_prompts(generator, prompts), SamplingParams(**params))


def test_overflowing_prompt_fails_alone(tiny_model_path):
    generator = load_local_generator(Checkpoint.inspect(tiny_model_path))
    prompts = data.make_inputs(3)
    ((token_id,),) = encode_prompts(generator, [" zebra"])
    embeddings = generator.model.model.embed_tokens
    embeddings.weight = torch.nn.Parameter(embeddings.weight.clone(), requires_grad=False)  # unties the output layer
    embeddings.weight[token_id] = torch.inf

    overflowed, *others = generate_outcomes(generator, [prompts[0] + " zebra a", *prompts], max_new_tokens=4)

    assert overflowed == Failure(MODEL_FAILED)
    assert others == generate_outcomes(generator, prompts, max_new_tokens=4)
    assert all(isinstance(outcome, Completion) for outcome in others)


def test_cache_shrinks_if_it_leaves_no_memory_for_the_prefill(tiny_model_path, monkeypatch):
    generator = load_local_generator(Checkpoint.inspect(tiny_model_path))
    prompts = data.make_inputs(8)
    expected = generate_outcomes(generator, prompts, max_new_tokens=4)
    create_kv_callback = DecodingCache.create_kv_callback

    def fail_with_large_cache(cache, batch):
        if len(cache.prompts) > 3:
            raise torch.OutOfMemoryError
        return create_kv_callback(cache, batch)

    monkeypatch.setattr(DecodingCache, "create_kv_callback", fail_with_large_cache)
    assert generate_outcomes(generator, prompts, max_new_tokens=4) == expected


def test_each_request_is_yielded_once_if_its_batch_runs_out_of_memory_later(tiny_model_path, monkeypatch):
    generator = load_local_generator(Checkpoint.inspect(tiny_model_path))
    prompts = encode_prompts(generator, data.make_inputs(4))
    params = SamplingParams(max_new_tokens=2)
    expected = generator.complete_prompts(prompts, params)
    generate_batch = generator._generate_batch

    def fail_after_first_row(batch_prompts, params):
        for result in generate_batch(batch_prompts, params):
            yield result
            if len(batch_prompts) > 1:
                raise torch.OutOfMemoryError

    monkeypatch.setattr(generator, "_generate_batch", fail_after_first_row)
    results = sorted(generator.generate_from_tokens(prompts, params), key=lambda result: result[0])
    assert results == list(enumerate(expected))


def test_request_is_yielded_before_the_others_in_its_batch_finish(tiny_generator):
    prompts = data.make_inputs(2)
    outputs = [completion.output for completion in generate_outcomes(tiny_generator, prompts, max_new_tokens=12)]
    requests = [Selection(token_ids=token_ids) for token_ids in encode_prompts(tiny_generator, prompts)]

    results = tiny_generator.generate(requests, SamplingParams(max_new_tokens=12, stops=[outputs[1][3:9]]))
    index, completion = next(results)

    assert (index, completion.finish_reason) == (1, "stop")
    assert completion.prompt_token_count == len(requests[1].token_ids)
    assert not torch.is_inference_mode_enabled()  # the caller's code runs between two results
    assert [(index, completion.output) for index, completion in results] == [(0, outputs[0])]


def test_sampling_depends_on_the_seed_and_not_on_the_batch(tiny_generator):
    prompts = data.make_inputs(5)
    params = {"max_new_tokens": 12, "temperature": 1.0, "stops": ["a"]}
    batched = generate_outcomes(tiny_generator, prompts, **params)
    assert [generate_outcomes(tiny_generator, [prompt], **params)[0] for prompt in prompts] == batched
    assert generate_outcomes(tiny_generator, prompts, seed=1, **params) != batched


def test_sampling_draws_from_the_tempered_distribution():
    sample_count = 4000
    logits = torch.tensor([0.0, 2.0, 4.0])
    random_streams = [torch.Generator().manual_seed(seed) for seed in range(sample_count)]
    counts = Counter(add_gumbel_noise(logits.expand(sample_count, 3), 2.0, random_streams).argmax(1).tolist())
    frequencies = [counts[token_id] / sample_count for token_id in range(3)]
    assert frequencies == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.03)


def test_stop_strings_do_not_match_inside_reasoning(reasoning_model_path):
    generator = load_local_generator(Checkpoint.inspect(reasoning_model_path))

    def generate_completion(prompt, **params):
        return generate_outcomes(generator, [prompt], **params)[0]

    reply = "<think>\n well</think>\n\n42"
    assert generate_completion("@", stops=["\n"], max_new_tokens=20) == Completion(reply, "stop", 8)
    opened = generate_completion("<think>", stops=["\n"], max_new_tokens=20, starts_in_reasoning=True)
    assert opened.output.endswith("</think>\n\n42")
    assert generate_completion("@", stops=["\n"], max_new_tokens=3) == Completion("<think>\n well", "length", 3)
    assert generate_completion("@", max_new_tokens=20) == Completion(f"{reply}\n  more", "stop", 9)


def test_empty_request_list_yields_nothing(tiny_generator):
    assert list(tiny_generator.generate([], SamplingParams(max_new_tokens=2))) == []
