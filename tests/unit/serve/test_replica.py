"""The key under which replicas share a pool."""

import pytest
from support.retrieval_plugins import write_plugin_file

from shotcaller.config.files import load_settings
from shotcaller.serve.replica import build_registry_key


@pytest.mark.parametrize(("option", "name"), [("select", "LengthRetriever"), ("encoder", "count_letters")])
def test_registry_key_depends_on_plugin_source(tmp_path, option, name):
    plugin_file = write_plugin_file(tmp_path)
    keywords = {"select": "knn"} | {option: f"{plugin_file}:{name}"}
    original_key = build_registry_key("pool.csv", load_settings(keywords))
    assert build_registry_key("pool.csv", load_settings(keywords)) == original_key
    assert build_registry_key("other.csv", load_settings(keywords)) != original_key

    plugin_file.write_text(plugin_file.read_text() + "VERSION = 2\n")
    assert build_registry_key("pool.csv", load_settings(keywords)) != original_key
