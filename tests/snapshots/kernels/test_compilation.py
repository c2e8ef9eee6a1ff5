import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import egowatch

IMPORTS = "from egowatch.snapshots.kernels.compilation import inline_kernel, kernel\n"


def test_kernel_runs_without_a_writable_cache_directory(tmp_path):
    # A regular file at each cache path stops even root from creating the directory.
    (tmp_path / "__pycache__").touch()
    script = tmp_path / "main.py"
    script.write_text(f"{IMPORTS}print(kernel(lambda x: x + 1)(1))")
    cache_paths = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(script))
    command = [sys.executable, script]
    assert subprocess.check_output(command, env=os.environ | cache_paths, text=True) == "2\n"


@pytest.mark.parametrize(
    ("source", "expression"),
    [
        pytest.param("@inline_kernel\ndef VALUE(): return {}", "VALUE()", id="inline kernel"),
        pytest.param("VALUE = {}", "VALUE", id="constant"),
    ],
)
def test_cached_kernel_is_recompiled_when_another_package_changes(tmp_path, source, expression):
    package = shutil.copytree(
        Path(egowatch.__file__).parent,
        tmp_path / "egowatch",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "caller.py").write_text(
        f"{IMPORTS}from egowatch.config.callee import VALUE\n"
        f"@kernel\ndef forward_value(): return {expression}\nprint(forward_value())"
    )
    command = [sys.executable, "-m", "egowatch.caller"]
    for value in (1, 22):
        (package / "config" / "callee.py").write_text(IMPORTS + source.format(value))
        assert int(subprocess.check_output(command, cwd=tmp_path)) == value
