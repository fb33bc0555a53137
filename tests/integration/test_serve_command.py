"""The errors of `shotcaller serve` and `shotcaller reload` that need no Ray."""

import hashlib
import socket

import pytest
import yaml
from support import clusters, data
from support.commands import run_command
from support.servers import start_endpoint

from shotcaller.jobs.commands.serve import extract_startup_error
from shotcaller.serve.options import TOKEN_VARIABLE

TOKEN = "0123456789abcdef"


@pytest.mark.parametrize(
    ("flags", "token", "message"),
    [
        ({"host": "0.0.0.0"}, "", f"needs {TOKEN_VARIABLE}"),
        ({}, "short", "at least 16"),
        ({"order": "first", "criterion": "ideal"}, "", "a bound"),
        ({"select": "auto"}, "", "--config"),
        ({"max_queue": 0}, "", "at least 1"),
        ({"input": "text"}, "", "no column 'text'"),
    ],
)
def test_invalid_server_is_rejected_before_ray_starts(
    job_flags, flags, token, message, monkeypatch, capsys, forbid_model_loading
):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    assert run_command("serve", pool=job_flags["pool"], port=0, **flags) == 2
    assert message in capsys.readouterr().err


def test_port_in_use_is_rejected_before_ray_starts(job_flags, capsys, forbid_model_loading):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run_command("serve", pool=job_flags["pool"], port=listener.getsockname()[1]) == 2
    assert "set --port" in capsys.readouterr().err


@pytest.mark.parametrize("error_class", ["ShotcallerError", "ConfigError"])
def test_replica_startup_error_is_reduced_to_one_sentence(error_class):
    serve_message = f"Deploying failed:\nTraceback:\n  File x\nshotcaller.errors.{error_class}: The model is bad.\n"
    assert extract_startup_error(serve_message) == "The model is bad."


def test_reload_reports_missing_server(capsys):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        assert run_command("reload", url=f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}") == 2
    assert "No shotcaller endpoint answers" in capsys.readouterr().err


def test_reload_reports_missing_token_and_invalid_pool(tmp_path, tiny_model_path, monkeypatch, capsys):
    path = tmp_path / "pool.csv"
    data.write_csv(path, data.make_records(5))
    with start_endpoint(path, token=TOKEN, model=tiny_model_path, select="bm25") as client:
        assert run_command("reload", url=client.url) == 2
        assert TOKEN_VARIABLE in capsys.readouterr().err
        monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
        assert run_command("reload", url=client.url) == 0
        assert "unchanged: 5 rows" in capsys.readouterr().out
        path.write_text("text,label\na,b\n")
        assert run_command("reload", url=client.url) == 2
        assert "has no column 'input'" in capsys.readouterr().err


def test_pool_that_lost_over_half_of_its_rows_needs_force(tmp_path, tiny_model_path, capsys):
    records = data.make_records(20)
    path = tmp_path / "pool.csv"
    data.write_csv(path, records)
    with start_endpoint(path, model=tiny_model_path, select="bm25") as client:
        data.write_csv(path, records[:10])
        assert run_command("reload", url=client.url) == 0
        data.write_csv(path, records[:4])
        assert run_command("reload", url=client.url) == 2
        assert "4 rows, under half of the previous 10" in capsys.readouterr().err
        assert client.post(None, "/reload?force=perhaps").json()["error"].startswith("`force`")
        assert client.get("/health").json()["rows"] == 10
        assert run_command("reload", url=client.url, force=True) == 0
        assert client.get("/health").json()["rows"] == 4


@pytest.mark.parametrize(("scheme", "exit_code"), [("http", 0), ("https", 2)])
def test_reload_does_not_connect_to_proxy(job_flags, scheme, exit_code, monkeypatch):
    with (
        start_endpoint(job_flags["pool"], token=TOKEN, model=job_flags["model"], select="bm25") as client,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
        monkeypatch.setenv(f"{scheme}_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert run_command("reload", url=client.url.replace("http", scheme)) == exit_code
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_make_wheel_writes_serve_config_that_changes_with_wheel(tmp_path):
    tree = clusters.copy_tree(tmp_path / "tree")
    clusters.build_wheel(tree)
    (wheel_path,) = (tree / "dist").glob("*.whl")
    (application,) = yaml.safe_load((tree / "build" / "serve.yaml").read_text())["applications"]
    (requirement,) = application["runtime_env"]["pip"]
    assert requirement.endswith(f"/{wheel_path.name}#sha256={hashlib.sha256(wheel_path.read_bytes()).hexdigest()}")
