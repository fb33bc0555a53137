"""The user's text is encoded as text, even if it spells a control token."""

import random

import pytest
from support import models
from tokenizers import AddedToken
from transformers import AutoTokenizer, LlamaTokenizer

from shotcaller.prompts.tokenizer import Tokenizer


def load_pretrained(name):
    """Load the tokenizer `name`. "sentencepiece" is a small one with a normalized control token."""
    if name != "sentencepiece":
        return AutoTokenizer.from_pretrained(name)
    pieces = ["<unk>", "<s>", "</s>", "▁", *"abs<>/[]INST|_\n", "▁a"]
    pretrained = LlamaTokenizer({piece: token_id for token_id, piece in enumerate(pieces)}, [("▁", "a")])
    pretrained.add_tokens([AddedToken("[INST]", normalized=True)])
    return pretrained


@pytest.mark.parametrize("name", [models.SMOL, models.GPT2, "sentencepiece"])
def test_any_text_is_encoded_as_text(name):
    tokenizer = Tokenizer(load_pretrained(name))
    reference = load_pretrained(name)
    control_tokens = {
        token_id: token.content
        for token_id, token in reference.added_tokens_decoder.items()
        if token.content != "<unk>"
    }
    generator = random.Random(0)
    for _ in range(100):
        text = "a" + "".join(generator.choices(["a", " a", "b", "\n", "<", "|", ">"], k=8))
        assert tokenizer.encode_texts([text])[0].tolist() == reference.encode(text)

        text += "".join(generator.choices([*control_tokens.values(), "<", "a"], k=4))
        token_ids = tokenizer.encode_texts([text])[0].tolist()
        assert set(token_ids).isdisjoint(control_tokens)
        assert tokenizer.decode_tokens(token_ids) == text
