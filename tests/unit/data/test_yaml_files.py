"""Task and config files."""

import pytest

from shotcaller import ShotcallerError
from shotcaller.config.files import load_settings

# Each alias doubles the size of the previous one, so formatting the whole value in a message would never finish.
NESTED_ALIASES = ", ".join(f"&a{depth + 1} [*a{depth}, *a{depth}]" for depth in range(60))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_task_and_config_files_in_every_encoding(tmp_path, encoding):
    (tmp_path / "task.yaml").write_bytes("instruction: Répondez.\r\n".encode(encoding))
    (tmp_path / "config.yaml").write_bytes("# café\r\ntask: task.yaml\r\nstop: 007\r\n".encode(encoding))
    settings = load_settings({}, tmp_path / "config.yaml")
    assert (settings.load_task().instruction, settings.stop) == ("Répondez.", "007")


@pytest.mark.parametrize("null", ["null", "~", "", "NULL"])
def test_a_null_value_is_not_set(tmp_path, null):
    task_lines = "".join(f"{key}: {null}\n" for key in ("instruction", "separator", "stop", "names", "context"))
    (tmp_path / "task.yaml").write_text(task_lines)
    (tmp_path / "config.yaml").write_text(f"task: task.yaml\nindex: {null}\nshots: {null}\ninstruction: {null}\n")
    settings = load_settings({}, tmp_path / "config.yaml")
    task = settings.load_task()
    assert (settings.index, settings.shots) == (None, 3)
    assert (task.instruction, task.separator, task.stops, task.label_names, task.layouts) == ("", "\n\n", (), {}, [{}])


@pytest.mark.parametrize("names", ["[null, ok]", "{0: null, 1: ok}"])
def test_a_quoted_null_and_a_label_are_text(tmp_path, names):
    (tmp_path / "config.yaml").write_text(f"task: {{names: {names}, stop: ['null', ~], instruction: '~'}}")
    task = load_settings({}, tmp_path / "config.yaml").load_task()
    assert (task.label_names["0"], task.label_names["1"], task.stops, task.instruction) == ("null", "ok", ["null"], "~")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Shots: 3", "unknown setting 'Shots'; the nearest is 'shots'"),
        ("max-new-tokens: 3\nmax_new_tokens: 4", "'max_new_tokens' twice"),
        ("shots: 3\n\tseed: 1", "line 2"),
        ("shots: 10001", "at most 10,?000"),
        ("stop: '\\n'", "a newline only in double quotes"),
        ("format: 2", "upgrade shotcaller"),
        ("#" * 2_000_001, "larger than the limit"),
        (f"model: [&a0 [x], {NESTED_ALIASES}]", "must be text"),
    ],
    ids=range(8),
)
def test_an_invalid_config_raises_an_error_that_names_the_cause(tmp_path, content, message):
    (tmp_path / "config.yaml").write_text(content)
    with pytest.raises(ShotcallerError, match=message):
        load_settings({}, tmp_path / "config.yaml")
