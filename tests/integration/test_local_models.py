"""What was stored for a local model directory is reused only while the directory is unchanged."""

import json
import os
import shutil

from support.commands import run_command, run_job

CONTENT_KEY = "the content of the model files"


def test_weights_that_keep_their_size_and_time_are_encoded_again(job_flags, tmp_path, capsys):
    model_directory = shutil.copytree(job_flags["model"], tmp_path / "model")
    flags = job_flags | {"model": model_directory}
    run_job("select", **flags)
    weights_path = model_directory / "model.safetensors"
    status = weights_path.stat()
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + bytes(4))
    os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert run_command("select", **flags) == 2
    assert f"differs in {CONTENT_KEY}:" in capsys.readouterr().err
    _, summary = run_job("select", **flags | {"out": tmp_path / "second"})
    assert summary["pool"]["encoded"] == 12


def test_a_run_without_a_content_hash_reopens_and_resumes(job_flags):
    flags = job_flags | {"select": "bm25", "max_new_tokens": 1}
    expected_results, _ = run_job("select", **flags)
    for path in flags["out"].glob("*/_stage.json"):
        manifest = json.loads(path.read_text())
        del manifest["inputs"][CONTENT_KEY]
        assert len(manifest["inputs"]["model files"]) == 32
        path.write_text(json.dumps(manifest))
    assert run_job("select", **flags)[0] == expected_results
    assert len(run_job("run", **flags)[0]) == 7
