"""The LangChain, DSPy and lm-evaluation-harness adapters, each against its real library."""

import asyncio
import json
import pickle

import pytest
from support import data
from support.openai_server import run_scripted_server
from support.retrieval_plugins import LengthRetriever, count_letters, write_plugin_file

from shotcaller import Selector, ShotcallerError


def select_records(records, query, **settings):
    (selection,) = Selector(records, **settings).select([query])
    return [records[index] for index in selection.demo_ids]


def test_langchain_templates_render_selector_prompt(tiny_model_path):
    from langchain_core.prompts import (
        ChatPromptTemplate,
        FewShotChatMessagePromptTemplate,
        FewShotPromptTemplate,
        PromptTemplate,
    )

    from shotcaller.integrations.langchain import ExampleSelector

    records = [record | {"output": f'{{"a": {index}}} {{input}}'} for index, record in enumerate(data.make_records(8))]
    settings = {"model": tiny_model_path, "order": "first"}
    (expected,) = Selector(records, **settings).select(["apple {x}"])

    plain_template = FewShotPromptTemplate(
        example_selector=ExampleSelector(records, escape_braces=True, **settings),
        example_prompt=PromptTemplate.from_template("Input: {input}\nOutput: {output}"),
        suffix="Input: {input}\nOutput:",
        input_variables=["input"],
    )
    assert plain_template.format(input="apple {x}", other="unused") == expected.prompt

    chat_template = FewShotChatMessagePromptTemplate(
        example_selector=ExampleSelector(records, escape_braces=False, **settings),
        example_prompt=ChatPromptTemplate.from_messages([("human", "{input}"), ("ai", "{output}")]),
        input_variables=["input"],
    )
    messages = asyncio.run(chat_template.aformat_messages(input="apple {x}"))
    assert [message.content for message in messages] == [message["content"] for message in expected.messages[:-1]]

    jinja_template = FewShotPromptTemplate(
        example_selector=ExampleSelector(data.convert_pairs(("a", "{{ input }}")), escape_braces="jinja2", **settings),
        example_prompt=PromptTemplate.from_template("{input} {output}"),
        suffix="{{ input }}",
        input_variables=["input"],
        template_format="jinja2",
    )
    assert jinja_template.format(input="b") == "a {{ input }}\n\nb"

    with pytest.raises(ShotcallerError, match=r"braces in 'output'.*`escape_braces` is required"):
        ExampleSelector(records, **settings)
    with pytest.raises(ShotcallerError, match="`escape_braces` is required"):
        ExampleSelector(**settings).add_example({"input": "a", "output": {"name": "b"}})


@pytest.mark.parametrize(
    "components",
    [{}, {"select": LengthRetriever()}, {"select": "knn", "encoder": count_letters}],
    ids=["built-in", "retriever object", "encoder function"],
)
def test_langchain_selector_built_incrementally_equals_one_built_at_once(tiny_model_path, components):
    from shotcaller.integrations.langchain import ExampleSelector

    settings = {"model": tiny_model_path} | components
    selector = ExampleSelector(**settings)
    records = data.make_records(6)
    query = {"input": "apple river"}
    for record_count, record in enumerate(records):
        assert len(selector.select_examples(query)) == min(record_count, 3)
        selector.add_example(record)
    with pytest.raises(ShotcallerError, match="answer is empty"):
        selector.add_example({"input": "no answer"})
    assert selector.select_examples(query) == select_records(records, query, **settings)
    with pytest.raises(ShotcallerError, match="'input' is missing"):
        selector.select_examples({"question": "apple"})


def test_framework_gets_all_shots_regardless_of_context_and_can_pickle_selector(tiny_model_path):
    from shotcaller.integrations.langchain import ExampleSelector

    settings = {"model": tiny_model_path, "select": "bm25", "shots": 4}
    long_output = {"output": "word " * 200}
    selector = ExampleSelector([record | long_output for record in data.make_records(5)], **settings)
    expected = [record | long_output for record in select_records(data.make_records(5), "apple", **settings)]
    assert selector.select_examples({"input": "apple"}) == expected
    assert pickle.loads(pickle.dumps(selector)).select_examples({"input": "apple"}) == expected


def test_dspy_sends_demos_in_prompt_order(tiny_model_path):
    import dspy

    from shotcaller.integrations.dspy import FewShot

    records = data.make_records(9)
    # Only the odd examples have reasoning, so DSPy would move those to the end.
    trainset = [
        dspy.Example(record | {"reasoning": "so"} if index % 2 else record) for index, record in enumerate(records)
    ]
    sent_conversations = []

    def handle_request(request):
        sent_conversations.append([message["content"] for message in json.loads(request.body)["messages"]])
        message = {"role": "assistant", "content": "[[ ## reasoning ## ]]\nso\n[[ ## output ## ]]\nred"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return 200, {"id": "a", "object": "chat.completion", "model": "any", "choices": [choice]}

    predictor = dspy.ChainOfThought("input -> output", rationale_field_type=str)
    program = FewShot(predictor, trainset, model=tiny_model_path, shots=5)
    program_copy = program.deepcopy()
    queries = data.make_inputs(2)
    with run_scripted_server(handle_request) as url:
        language_model = dspy.LM("openai/any", "chat", api_base=url, api_key="none", cache=False)
        with dspy.context(adapter=dspy.ChatAdapter(), lm=language_model):
            assert program(input=queries[0]).output == "red"
            assert asyncio.run(program_copy.acall(input=queries[1])).output == "red"

    assert program_copy.trainset.record_selector is program.trainset.record_selector
    assert program.predictors()[0].demos == []
    selections = Selector(records, model=tiny_model_path, shots=5).select(queries)
    for messages, selection in zip(sent_conversations, selections, strict=True):
        assert {index % 2 for index in selection.demo_ids} == {0, 1}
        sent_inputs = [text.splitlines()[-1] for text in messages[1:-1:2]]
        assert sent_inputs == [records[index]["input"] for index in selection.demo_ids]
    with pytest.raises(ShotcallerError, match="each predictor"):
        FewShot(program, trainset, model=tiny_model_path)


def test_dspy_uses_retriever_object(tiny_model_path):
    import dspy

    from shotcaller.integrations.dspy import FewShot

    records = data.make_records(9)
    settings = {"model": tiny_model_path, "select": LengthRetriever()}
    program = FewShot("input -> output", map(dspy.Example, records), **settings)
    assert [demo.toDict() for demo in program.demos(input="apple")] == select_records(records, "apple", **settings)


def test_dspy_accepts_omitted_inputs_that_have_defaults(tiny_model_path):
    import dspy

    from shotcaller.integrations.dspy import FewShot

    class Signature(dspy.Signature):
        input: str = dspy.InputField()
        tone: str = dspy.InputField(default="calm")
        hint: str | None = dspy.InputField()
        output: str = dspy.OutputField()

    trainset = data.convert_pairs(("apple pie", "a"), ("apple", "b"), ("river", "c"))
    program = FewShot(Signature, trainset, model=tiny_model_path, select="bm25", shots=1)
    for inputs in ({}, {"tone": "calm", "hint": None}):
        assert [demo.toDict() for demo in program.demos(input="apple", **inputs)] == trainset[:1]


def test_dspy_matches_text_passes_media_through_and_saves_its_trainset(tiny_model_path, tmp_path):
    import dspy

    from shotcaller.integrations.dspy import FewShot

    class Signature(dspy.Signature):
        image: dspy.Image = dspy.InputField()
        sounds: list[dspy.Audio] = dspy.InputField()
        question: str = dspy.InputField()
        answer: str = dspy.OutputField()

    class Pipeline(dspy.Module):
        def __init__(self, trainset):
            self.step = FewShot(Signature, trainset, model=tiny_model_path, select="bm25", shots=2)

    def build_inputs(letter, question):
        content = letter * 40_000
        sounds = [dspy.Audio(data=content, audio_format="wav")]
        return {"image": dspy.Image(f"data:image/png;base64,{content}"), "sounds": sounds, "question": question}

    questions = {"A": "Which color?", "B": "Which color?", "C": "How many?", "D": "What color is the roof?"}
    trainset = [build_inputs(letter, question) | {"answer": letter} for letter, question in questions.items()]
    query = build_inputs("A", "Which color?")
    pipeline = Pipeline(trainset)
    demos = pipeline.step.demos(**query)
    assert [dict(demo.items()) for demo in demos] == [trainset[3], trainset[1]]

    pipeline.save(tmp_path / "state.json")
    loaded_pipeline = Pipeline([])
    loaded_pipeline.load(tmp_path / "state.json")
    loaded_demos = loaded_pipeline.reset_copy().step.demos(**query)
    adapter = dspy.ChatAdapter()
    assert adapter.format(Signature, loaded_demos, query) == adapter.format(Signature, demos, query)


@pytest.mark.parametrize("select", ["bm25", "{file}:LengthRetriever"])
def test_lm_eval_requests_selector_prompts(tiny_model_path, tmp_path, select):
    import lm_eval
    from lm_eval.tasks import TaskManager

    pool = data.make_records(9)
    queries = data.make_records(4, seed=1)
    data_files = {
        "train": data.write_csv(tmp_path / "a.csv", pool),
        "test": data.write_csv(tmp_path / "b.csv", queries),
    }
    base_task = {
        "task": "colors",
        "dataset_path": "csv",
        "dataset_kwargs": {"data_files": data_files},
        "fewshot_split": "train",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Input: {{input}}\nOutput:",
        "doc_to_choice": ["red", "blue", "grey"],
        "doc_to_target": "output",
    }
    settings = {"model": str(tiny_model_path), "select": select.format(file=write_plugin_file(tmp_path))}
    settings["order"] = "first"
    (tmp_path / "base.yaml").write_text(json.dumps(base_task))
    (tmp_path / "selecting.yaml").write_text(
        "include: base.yaml\n"
        "task: selecting\n"
        "class: !function shotcaller.integrations.lm_eval.SelectingTask\n"
        f"metadata: {json.dumps({'shotcaller': settings})}\n"
    )
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    results = lm_eval.simple_evaluate(
        "dummy", tasks=["selecting"], num_fewshot=2, task_manager=manager, bootstrap_iters=0
    )

    def add_rendered_text(records):
        return [record | {"rendered": f"Input: {record['input']}\nOutput:"} for record in records]

    selector = Selector(add_rendered_text(pool), task={"match": "rendered"}, shots=2, **settings)
    expected_prompts = [selection.prompt for selection in selector.select(add_rendered_text(queries))]
    assert [sample["arguments"][0][0] for sample in results["samples"]["selecting"]] == expected_prompts
