"""Model files store indices into these declarations, so their keys and order are pinned."""

from egowatch.models.trees.features import COUNT_FEATURES, ROLES, STATISTICS


def test_role_and_statistic_keys_and_order_are_stable():
    assert [(role.key, role.is_single_node) for role in ROLES] == [
        ("senders", False),
        ("receivers", False),
        ("senders' senders", False),
        ("receivers' receivers", False),
        ("senders' other receivers", False),
        ("receivers' other senders", False),
        ("the latest sender", True),
        ("the latest receiver", True),
    ]
    assert [statistic.key for statistic in STATISTICS] == ["mean", "lowest", "highest"]


def test_count_keys_and_order_are_stable():
    assert [feature.key for feature in COUNT_FEATURES] == [
        "senders in the ego-graph",
        "receivers in the ego-graph",
        "senders' senders in the ego-graph",
        "receivers' receivers in the ego-graph",
        "senders' other receivers in the ego-graph",
        "receivers' other senders in the ego-graph",
        "the latest sender in the ego-graph",
        "the latest receiver in the ego-graph",
        "nodes within two hops",
        "neighbours in a triangle",
        "receivers on a cycle of three",
        "nodes on a cycle of four",
        "nodes that gather from several receivers",
        "nodes that scatter to several senders",
        "nodes that share several senders",
        "nodes that share several receivers",
        "edges in the ego-graph",
    ]
