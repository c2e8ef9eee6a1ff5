"""Readers that turn files of historical data into batches of events."""

from pathlib import Path

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.stream.ingest.sources.dgraph import try_open_dgraph
from egowatch.stream.ingest.sources.download import download_elliptic
from egowatch.stream.ingest.sources.elliptic import try_open_elliptic
from egowatch.stream.ingest.sources.files import list_files
from egowatch.stream.ingest.sources.source import Source
from egowatch.stream.ingest.sources.tables import open_tables

__all__ = ["Source", "open_source"]


def open_source(source: str | Path, read_settings: ReadSettings) -> Source:
    """Open a stream directory, an edges file, or Elliptic or DGraph in its published format."""
    path = Path(source).expanduser()
    if str(source) == "elliptic" and not path.exists():
        path = download_elliptic()
    if not path.exists():
        raise EgowatchError(f"there is no file or directory {source}")
    files = list_files(path)
    data_set = try_open_elliptic(path, files, read_settings) or try_open_dgraph(
        files, read_settings
    )
    if data_set and (read_settings.derive or read_settings.where):
        raise EgowatchError(
            "--derive and --where do not apply to the formats of Elliptic and DGraph"
        )
    return data_set or open_tables(path, files, read_settings)
