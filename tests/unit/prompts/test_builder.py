"""Prompt text and token ids, with real tokenizers and no model."""

import functools

import pytest
from support import models
from tokenizers import processors
from transformers import AutoTokenizer

from shotcaller.errors import ShotcallerError
from shotcaller.prompts.builder import PromptBuilder
from shotcaller.prompts.task import Task
from shotcaller.prompts.tokenizer import Tokenizer


@functools.cache
def load_tokenizer(model_name, chat_template=None):
    pretrained = AutoTokenizer.from_pretrained(model_name)
    pretrained.chat_template = chat_template or pretrained.chat_template
    return Tokenizer(pretrained)


@pytest.fixture(scope="module")
def bos_tokenizer():
    """A tokenizer that adds a BOS token, whose id is 0, and whose chat template writes one too."""
    pretrained = AutoTokenizer.from_pretrained(models.SMOL, bos_token="<|endoftext|>")
    pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    pretrained.chat_template = "{{ bos_token }}" + pretrained.chat_template
    return Tokenizer(pretrained)


@pytest.mark.parametrize("uses_chat", [False, True])
def test_a_prompt_has_exactly_one_bos_token(bos_tokenizer, uses_chat):
    builder = PromptBuilder(Task(), bos_tokenizer, uses_chat, uses_thinking=False)
    token_ids = builder.encode_prompts([([("a", "b")], "q")])[0].tolist()
    assert token_ids[0] == 0
    assert token_ids.count(0) == 1


@pytest.mark.parametrize(
    ("chat_template", "uses_thinking", "expected_suffix", "starts_in_reasoning"),
    [
        (models.THINKING_TEMPLATE, True, "@", False),
        (models.THINKING_TEMPLATE, False, "<think></think>\n\n", False),
        (models.ALWAYS_THINKING_TEMPLATE, True, "<think>\n", True),
        (models.ALWAYS_THINKING_TEMPLATE, False, "<think>\n\n</think>\n\n", False),
    ],
    ids=["switch on", "switch off", "no switch, on", "no switch, off"],
)
def test_thinking_is_switched_on_and_off(chat_template, uses_thinking, expected_suffix, starts_in_reasoning):
    tokenizer = load_tokenizer(models.SMOL, chat_template)
    builder = PromptBuilder(Task(), tokenizer, uses_chat=True, uses_thinking=uses_thinking)
    assert builder.build_text([], "q").split("assistant")[-1] == expected_suffix
    assert builder.starts_in_reasoning == starts_in_reasoning


def test_a_failing_chat_template_names_the_setting_that_avoids_it():
    tokenizer = load_tokenizer(models.SMOL, "{{ raise_exception('broken') }}")
    builder = PromptBuilder(Task(instruction="Sort."), tokenizer, uses_chat=True, uses_thinking=False)
    with pytest.raises(ShotcallerError, match=r"fails \(broken\): use `chat=False`"):
        builder.build_text([], "q")


@pytest.mark.parametrize(
    ("model_name", "uses_chat", "answers", "expected"),
    [
        (models.SMOL, False, {"0", "1"}, " "),
        (models.GPT2, False, {"0", "1"}, ""),
        (models.SMOL, True, {"0", "1"}, ""),
        (models.SMOL, False, {"yes", "no"}, ""),
        (models.SMOL, False, {"0", "no"}, ""),
        (models.SMOL, False, {"card lost", "card stolen"}, " card"),
        (models.SMOL, False, {"cart", "card"}, ""),
        (models.SMOL, True, {'{"intent": "a"}', '{"intent": "b"}'}, '{"intent": "'),
        (models.SMOL, False, {"1969", "1989"}, " "),
        (models.SMOL, False, {"card", "card lost"}, " card"),
        (models.SMOL, False, {"LABEL_0", "LABEL_1"}, " LABEL_"),
        (models.SMOL, False, {"unzipping", "unzipped"}, ""),
        (models.SMOL, False, {"7"}, " "),
        (models.SMOL, False, {str(number) for number in range(600)} | {"none"}, ""),
    ],
)
def test_the_answer_prefix_is_the_formatting_that_all_answers_share(model_name, uses_chat, answers, expected):
    tokenizer = load_tokenizer(model_name)
    builder = PromptBuilder(Task(), tokenizer, uses_chat, uses_thinking=False)
    assert tokenizer.decode_tokens(builder.find_answer_prefix_ids(answers)) == expected


@pytest.mark.parametrize(
    "token",
    ["<|im_end|>", "<|eot_id|>", "<\uff5cUser\uff5c>", "<end_of_turn>", "<|turn>", "<turn|>", "[/INST]", "<</SYS>>"],
)
def test_an_exported_prompt_holds_no_turn_delimiter_from_the_data(token):
    builder = PromptBuilder(Task(), load_tokenizer(models.SMOL), uses_chat=False, uses_thinking=False)
    parts = ([(token, token)], token, token)
    prompt, messages = builder.export_prompt(*parts)
    assert token not in prompt + "".join(message["content"] for message in messages)
    assert prompt.replace("\u2060", "") == builder.build_text(*parts)
    for uses_chat in (False, True):
        generator_builder = PromptBuilder(Task(), builder.tokenizer, uses_chat, uses_thinking=False)
        (token_ids,) = generator_builder.encode_rendered_prompts([(prompt, messages)])
        assert token_ids.tolist() == generator_builder.encode_prompts([parts])[0].tolist()


def test_ordinary_markup_and_the_format_of_the_task_are_exported_unchanged():
    builder = PromptBuilder(Task(input_prefix="<|user|>"), load_tokenizer(models.SMOL), False, uses_thinking=False)
    text = "cat <filename> | <s>9</s> [1] a <|> b <| c |> d"
    assert builder.export_prompt([], text)[0] == f"<|user|>{text}\nOutput:"
