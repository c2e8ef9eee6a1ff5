"""Which columns the behaviour state tracks. A model stores its layout."""

from functools import lru_cache

import msgspec

from egowatch.snapshots.events import TableName
from egowatch.snapshots.features.behaviour.declarations import BehaviourFeature, declare_features
from egowatch.snapshots.features.behaviour.scopes import Scope, ScopeType


class TableLayout(msgspec.Struct, frozen=True, cache_hash=True):
    """The tracked columns of the edges or of the node events."""

    entities: tuple[str, ...] = ()
    """The first is the event's owner, `src` or `id`. Each other one forms a pair with it."""
    entity_names: tuple[str, ...] = ()
    """What feature names call each of `entities`, such as "card"."""
    numbers: tuple[str, ...] = ()
    """Pairs, and an owner's categories, summarise only the first."""
    categories: tuple[str, ...] = ()

    @property
    def key_columns(self) -> tuple[str, ...]:
        return self.entities + self.categories

    def list_scopes(self) -> list[Scope]:
        """Return the scopes in feature order: each reads its record before a later one writes."""
        if not self.entities:
            return []
        owner, first_number = self.entities[0], self.numbers[:1]
        pairs = {other: (owner, other) for other in self.entities[1:]}
        scopes = []
        if "dst" in pairs:
            scopes += [Scope(ScopeType.REVERSE, (end,), first_number) for end in ("src", "dst")]
            scopes += [Scope(ScopeType.REVERSE, ("dst", "src"))]
        scopes += [Scope(ScopeType.GROUP, pair, first_number) for pair in pairs.values()]
        for category in self.categories:
            scopes += [Scope(ScopeType.GROUP, (category,), self.numbers)]
            scopes += [Scope(ScopeType.GROUP, (owner, category), first_number)]
        first_pair = next(iter(pairs.values()), ())
        for entity in self.entities:
            scopes += [
                Scope(ScopeType.ENTITY, (entity,), self.numbers, pairs.get(entity, first_pair)),
                Scope(ScopeType.LABELS, (entity,)),
                Scope(ScopeType.GRAPH_SCORE, (entity,)),
            ]
        return scopes


class BehaviourLayout(msgspec.Struct, frozen=True, cache_hash=True):
    edges: TableLayout = TableLayout()
    nodes: TableLayout = TableLayout()

    def get_table(self, table_name: TableName) -> TableLayout:
        return self.edges if table_name == "edges" else self.nodes

    def get_features(self, table_name: TableName) -> tuple[BehaviourFeature, ...]:
        """Return the declarations of the columns that `BehaviourState` computes for the table."""
        return _declare_table_features(self.get_table(table_name))


@lru_cache(maxsize=64)
def _declare_table_features(table: TableLayout) -> tuple[BehaviourFeature, ...]:
    names = dict(zip(table.entities, table.entity_names, strict=True))
    return declare_features(table.list_scopes(), names)
