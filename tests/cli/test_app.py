import subprocess
import sys

import pytest


def run_egowatch(*arguments, python_options=()):
    command = [sys.executable, *python_options, "-m", "egowatch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("arguments", [["--help"], ["replay", "--help"], ["run", "--help"]])
def test_help_imports_no_heavy_library(arguments):
    result = run_egowatch(*arguments, python_options=["-X", "importtime"])
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported_modules
    assert not imported_modules & {"torch", "numpy", "pyarrow", "sqlalchemy", "faust", "aiohttp"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["replay", "no-such-file.csv", "--out", "{}"], "no-such-file.csv"),
        (["replay", "x.csv", "--out", "{}", "--slice", "soon"], "--slice: 'soon'"),
        (["models", "--store", "{}"], "there is no store"),
    ],
)
def test_user_error_prints_one_line_and_exits_with_status_1(tmp_path, arguments, expected_message):
    result = run_egowatch(*(argument.format(tmp_path / "run") for argument in arguments))
    assert result.returncode == 1
    assert expected_message in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()
