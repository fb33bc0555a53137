import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_from_the_sdist_has_every_file_and_runs_outside_the_checkout(tmp_path):
    package_directories = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    source_directory = tmp_path / "source"
    expected_files = set()
    for package, directory in package_directories.items():
        copy = source_directory / directory
        shutil.copytree(ROOT / directory, copy, ignore=shutil.ignore_patterns("__pycache__"))
        expected_files |= {f"{package.replace('.', '/')}/{path.relative_to(copy)}" for path in copy.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source_directory], check=True, capture_output=True)
    with zipfile.ZipFile(next(source_directory.glob("dist/*.whl"))) as wheel:
        assert expected_files - set(wheel.namelist()) == {"shotcaller/serve/config.yaml"}
        wheel.extractall(tmp_path / "site")

    script = "import sys, shotcaller.jobs.cli as cli; assert '/site/' in cli.__file__; sys.exit(cli.main())"
    arguments = ["grade", "sample:reverse-pool.csv", "--task", "reverse", "--prediction", "input", "--out", "out"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, text=True
    )
    assert "of 100" in output
