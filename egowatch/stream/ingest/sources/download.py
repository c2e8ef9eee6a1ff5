"""Downloads Elliptic from PyTorch Geometric's mirror into the user's cache."""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

from egowatch.errors import EgowatchError
from egowatch.stream.ingest.sources.elliptic import FILE_NAMES

_DEFAULT_BASE_URL = "https://data.pyg.org/datasets/elliptic"
_TIMEOUT_SECONDS = 30


def download_elliptic() -> Path:
    """Download those of the three zip files that are not cached, and return their directory."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = cache_home / "egowatch" / "elliptic"
    base_url = os.environ.get("EGOWATCH_ELLIPTIC_URL", _DEFAULT_BASE_URL).rstrip("/")
    directory.mkdir(parents=True, exist_ok=True)
    for name in FILE_NAMES:
        if not (directory / f"{name}.zip").exists():
            _download_zip(f"{base_url}/{name}.zip", directory / f"{name}.zip")
    return directory


def _download_zip(url: str, target_path: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    from rich.console import Console
    from rich.progress import wrap_file

    name = target_path.name
    try:
        # Only a complete file is renamed to `target_path`, so an interrupted download is retried.
        with tempfile.TemporaryDirectory(dir=target_path.parent, prefix=".") as temporary_directory:
            partial_path = Path(temporary_directory) / name
            with (
                urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
                partial_path.open("wb") as file,
            ):
                content_length = int(response.headers.get("Content-Length", 0))
                console = Console(stderr=True)
                with wrap_file(response, content_length, description=name, console=console) as body:
                    shutil.copyfileobj(body, file)
            zipfile.ZipFile(partial_path).close()
            partial_path.replace(target_path)
    except (OSError, ValueError, HTTPException, zipfile.BadZipFile) as error:
        raise EgowatchError(
            f"cannot download {url}: {error}. Download Elliptic from Kaggle"
            " (ellipticco/elliptic-data-set) and pass the zip file's path"
        ) from error
