"""Loading, naming and fingerprinting of users' components."""

import functools
import logging
import pickle
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from shotcaller.errors import ShotcallerError, use_flag_names
from shotcaller.hashing import hash_values
from shotcaller.plugins import Plugin, is_plugin_reference

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Retriever:
    weight: float = 1.0

def create_retriever():
    return Retriever()
"""


class Component:
    def __init__(self, state=None):
        self._state = state

    def get_state(self):
        return self._state


@dataclass(slots=True)
class SlottedComponent:
    state: int


@pytest.fixture
def plugin_path(tmp_path):
    path = tmp_path / "components.py"
    path.write_text(SOURCE)
    return path


def compute_fingerprint(value):
    return Plugin.from_value("select", value).fingerprint


def define_component(source):
    """Execute `source`, as a notebook would, and return the value of its name `component`."""
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return namespace["component"]


@pytest.mark.parametrize("value", ["a.py:f", "~/dir:name/a.py:Class"])
def test_recognizes_a_reference(value):
    assert is_plugin_reference(value)


@pytest.mark.parametrize(
    "value", ["bm25", "a.py", "a.py:", "llama3:8b", "http://127.0.0.1:8000", "org/model", None, len]
)
def test_other_values_are_not_references(value):
    assert not is_plugin_reference(value)


def test_a_reference_has_a_name_a_label_and_the_stored_fingerprint(plugin_path):
    plugin = Plugin.from_value("select", "components.py:Retriever", plugin_path.parent)
    assert (plugin.name, plugin.label, plugin.is_object) == ("Retriever", "components.py:Retriever", False)
    assert plugin.fingerprint == hash_values("Retriever", repr(SOURCE.encode()))
    assert Plugin.from_value("select", plugin) is plugin


def test_a_file_is_executed_once_and_again_after_an_edit(plugin_path):
    retriever_class = Plugin.from_value("select", f"{plugin_path}:Retriever").load()
    create_retriever = Plugin.from_value("encoder", f"{plugin_path}:create_retriever").load()
    assert type(create_retriever()) is retriever_class

    plugin_path.write_text(SOURCE.replace("1.0", "2.0"))
    assert Plugin.from_value("select", f"{plugin_path}:Retriever").load_instance().weight == 2


def test_a_pickled_plugin_and_its_instances_load_without_the_file(plugin_path):
    plugin = Plugin.from_value("select", f"{plugin_path}:Retriever")
    pickled_plugin = pickle.dumps(plugin)
    pickled_instance = pickle.dumps(plugin.load_instance())
    del sys.modules[plugin.load().__module__]
    plugin_path.unlink()

    restored_plugin = pickle.loads(pickled_plugin)
    assert restored_plugin == plugin
    assert restored_plugin.load_instance() == pickle.loads(pickled_instance)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "FileNotFoundError"),
        ("x = 1", "does not define 'f'; the nearest is 'x'"),
        ("def", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_load_error_names_the_option_and_the_value(tmp_path, source, reason):
    if source:
        (tmp_path / "a.py").write_text(source)
    with pytest.raises(ShotcallerError, match=rf"`select='a.py:f'` cannot be loaded.*{reason}"):
        Plugin.from_value("select", "a.py:f", tmp_path).load()
    with use_flag_names(), pytest.raises(ShotcallerError, match=rf"--select a.py:f cannot be loaded.*{reason}"):
        Plugin.from_value("select", "a.py:f", tmp_path).load()


def test_a_string_without_a_name_is_rejected():
    with pytest.raises(ShotcallerError, match=r"must have the form FILE\.py:NAME"):
        Plugin.from_value("select", "a.py")


def test_a_class_that_needs_arguments_cannot_be_instantiated():
    with pytest.raises(ShotcallerError, match=r"SlottedComponent'` cannot be loaded \(TypeError"):
        Plugin.from_value("select", SlottedComponent).load_instance()


def test_an_error_of_the_plugin_is_translated_and_chained():
    plugin = Plugin.from_value("encoder", len)
    message = r"`encoder='builtins.len'` failed \(KeyError: 'x'\)"
    with pytest.raises(ShotcallerError, match=message) as error_info, plugin.translate_errors():
        raise KeyError("x")
    assert isinstance(error_info.value.__cause__, KeyError)
    with pytest.raises(ShotcallerError, match=r"^unchanged$"), plugin.translate_errors():
        raise ShotcallerError("unchanged")


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (Component(), "Component"),
        (Component, "Component"),
        (Component().get_state, "get_state"),
        (define_component, "define_component"),
        (functools.partial(define_component, "x"), "define_component"),
    ],
)
def test_an_object_is_named_after_its_function_or_class(value, name):
    plugin = Plugin.from_value("select", value)
    assert plugin.is_object
    assert plugin.name == name
    assert plugin.label.startswith(__name__)
    assert plugin.label.endswith(f".{name}")
    assert plugin.load() is value


@pytest.mark.parametrize(
    "template",
    [
        "def component(x): return x + VALUE",
        "def component(x=VALUE): return x",
        "def component(*, x=VALUE): return x",
        "def component(xs): return [lambda: x + VALUE for x in xs]",
        "component = (lambda offset: lambda x: x + offset)(VALUE)",
        "OFFSET = VALUE\ndef component(x): return x + OFFSET",
        "def helper(): return VALUE\ndef component(): return helper()",
        "import functools\n@functools.cache\ndef component(): return VALUE",
        "import functools\ncomponent = functools.partial(round, ndigits=VALUE)",
        "class Base:\n  @staticmethod\n  def score(): return VALUE\nclass Child(Base): pass\ncomponent = Child()",
        "class Retriever(dict):\n  def score(self): return VALUE\ncomponent = Retriever()",
        "from dataclasses import dataclass\n@dataclass\nclass component:\n  weight: int = VALUE",
        "class Retriever:\n  weight = VALUE\ncomponent = Retriever()",
    ],
)
def test_the_fingerprint_follows_the_code_but_not_its_line_numbers(template):
    source = template.replace("VALUE", "1")
    fingerprint = compute_fingerprint(define_component(source))
    assert compute_fingerprint(define_component("\n\n" + source)) == fingerprint
    assert compute_fingerprint(define_component(template.replace("VALUE", "2"))) != fingerprint


@pytest.mark.parametrize(
    "create_component",
    [
        Component,
        SlottedComponent,
        lambda number: Component(number).get_state,
        lambda number: Component({"key": [{number}]}),
        lambda number: Component(Path(str(number))),
        lambda number: Component(SimpleNamespace(_number=number)),
        lambda number: Component(np.append(np.zeros(100_000), number)),
        lambda number: Component(pd.DataFrame({"text": ["a"], "number": [number]})),
    ],
)
def test_the_fingerprint_follows_the_state(create_component):
    assert compute_fingerprint(create_component(1)) == compute_fingerprint(create_component(1))
    assert compute_fingerprint(create_component(1)) != compute_fingerprint(create_component(2))


def test_the_fingerprint_tolerates_resources_cycles_and_deep_nesting():
    def create_component():
        nested = []
        for _ in range(5000):
            nested = [nested]
        component = Component([threading.Lock(), logging.getLogger("user"), object(), nested])
        component.get_state().append(component)
        return component

    assert compute_fingerprint(create_component()) == compute_fingerprint(create_component())
