"""The interface between the file readers and their consumers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from egowatch.config.settings import Options
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.inventory import FieldInventory


@dataclass(frozen=True)
class Source:
    paths: list[Path]
    read_batches: Callable[[], Iterator[Events]]
    """Each call reads from the start. Batches are bounded in size, and not sorted by time."""
    default_options: Options = field(default_factory=dict)
    """The settings that the format implies, such as Elliptic's slice width."""
    inventory: FieldInventory = field(default_factory=FieldInventory)
    """The fields of the batches that have been read."""
