import numpy as np
import pyarrow as pa

from egowatch.snapshots.events import Events
from egowatch.snapshots.features.behaviour.selection import MAX_NUMBERS, select_layout

ROW_COUNT = 2000


def generate_columns(seed):
    rng = np.random.default_rng(seed)
    cards = rng.integers(100, size=ROW_COUNT)
    return {
        "src": [f"card:{card}" for card in cards],
        "dst": [f"shop:{shop}" for shop in rng.integers(50, size=ROW_COUNT)],
        "entity_ip": [f"10.0.0.{card}" for card in cards],
        "num_city_size": np.random.default_rng(0).lognormal(9, 2, 100)[cards],
        "num_flag": rng.integers(2, size=ROW_COUNT).astype(float),
        "num_value": rng.lognormal(3, 1, ROW_COUNT),
        "text_category": rng.choice(list("abcdefgh"), ROW_COUNT),
        "text_gender": np.array(["f", "m"])[cards % 2],
        "text_memo": [f"memo {index}" for index in range(ROW_COUNT)],
    }


def test_layout_tracks_columns_that_vary_within_an_entity():
    layout = select_layout(Events(edges=pa.table(generate_columns(0)))).edges
    assert layout.entities == ("src", "dst", "entity_ip")
    assert layout.entity_names == ("card", "shop", "ip")
    assert (layout.numbers, layout.categories) == (("num_value",), ("text_category",))


def test_wide_layout_is_bounded_and_stable_and_drops_absent_columns():
    layouts = []
    for seed in range(4):
        noise = np.random.default_rng(seed).lognormal(0, 0.3, (40, ROW_COUNT))
        columns = generate_columns(seed) | {f"num_a{i}": values for i, values in enumerate(noise)}
        layouts.append(select_layout(Events(edges=pa.table(columns)), *layouts[-1:]))
    assert len(set(layouts)) == 1
    assert len(layouts[0].edges.numbers) == MAX_NUMBERS
    assert layouts[0].edges.numbers[0] == "num_value"
    del columns["num_value"]
    assert (
        "num_value" not in select_layout(Events(edges=pa.table(columns)), layouts[0]).edges.numbers
    )


def test_node_events_are_tracked_only_if_ids_repeat():
    values = np.random.default_rng(0).lognormal(size=ROW_COUNT)
    for id_count, is_tracked in ((ROW_COUNT, False), (100, True)):
        ids = [str(index % id_count) for index in range(ROW_COUNT)]
        layout = select_layout(Events(nodes=pa.table({"id": ids, "num_balance": values})))
        assert bool(layout.get_features("nodes")) == is_tracked
