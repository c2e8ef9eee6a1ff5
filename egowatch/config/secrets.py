"""Secrets come from the environment, so that no command line or config file shows them."""

import os
from pathlib import Path


def read_secret(variable_name: str) -> str | None:
    """Read the file named by the environment variable `NAME_FILE`, or else the variable `NAME`."""
    if path := os.environ.get(f"{variable_name}_FILE"):
        return Path(path).read_text(encoding="utf-8-sig").rstrip("\r\n")
    return os.environ.get(variable_name)
