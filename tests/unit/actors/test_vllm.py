"""`VllmGenerator` against a stub of vLLM."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

from shotcaller.actors.vllm import VllmGenerator
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.generators.base import SamplingParams


class StubEngine:
    """Generates the text that `replies` maps a prompt's token to, and stops at the first stop string anywhere in it."""

    def __init__(self, tokenizer, replies):
        self.tokenizer = tokenizer
        self.replies = replies
        self.pending_results = []
        self.received_stops = []

    def add_request(self, request_id, prompt, params):
        self.received_stops.append(params.stop)
        text = self.replies[prompt["prompt_token_ids"][0]]
        stop = next((stop for stop in params.stop if stop in text), None)
        if stop:
            text = text[: text.index(stop) + len(stop)]
        output = SimpleNamespace(token_ids=self.tokenizer.encode_texts([text])[0].tolist(), stop_reason=stop)
        self.pending_results.append(SimpleNamespace(request_id=request_id, outputs=[output]))

    def step(self):
        return [self.pending_results.pop(0)]


def test_request_is_resubmitted_if_vllm_stops_before_the_reply(tiny_model_path, monkeypatch):
    checkpoint = Checkpoint.inspect(tiny_model_path)
    engine = StubEngine(checkpoint.load_tokenizer(), {1: "\nred\nmore", 2: "blue\nmore"})
    vllm = mock.Mock(SamplingParams=SimpleNamespace)
    vllm.LLM.return_value.llm_engine = engine
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    with mock.patch.dict(os.environ):
        generator = VllmGenerator(checkpoint, max_sequence_length=64)

    results = generator.generate_from_tokens([[1], [2]], SamplingParams(max_new_tokens=8, stops=["\n"]))

    assert [(index, completion.output) for index, completion in results] == [(1, "blue"), (0, "\nred")]
    assert engine.received_stops == [["\n"], ["\n"], []]
    assert vllm.LLM.call_args.kwargs["max_model_len"] == 64
