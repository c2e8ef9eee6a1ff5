"""Runs the `sh` and `python` examples of each page of the manual, and checks its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {}
    for language, code in EXAMPLE_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        else:
            result = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, f"{code}\n{result.stderr}"


def test_link_targets_exist_and_readme_links_every_page():
    targets_by_page = {
        page: {
            (page.parent / target).resolve()
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        }
        for page in PAGES
    }
    assert [path for paths in targets_by_page.values() for path in paths if not path.exists()] == []
    assert set(PAGES[1:]) <= targets_by_page[PAGES[0]]
