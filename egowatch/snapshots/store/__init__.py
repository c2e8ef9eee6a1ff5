"""The store: its files, commits, catalogue, migrations and repositories."""

from egowatch.snapshots.store.store import Store

__all__ = ["Store"]
