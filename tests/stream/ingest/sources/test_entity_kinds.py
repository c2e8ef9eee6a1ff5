import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from msgspec.structs import replace

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.ingest.sources.suggestions import suggest_read_settings

ROW_COUNT = 3000


def generate_ids(relation):
    """Return the two ends of each edge."""
    rng = np.random.default_rng(0)
    src, dst = rng.integers(200, size=(2, ROW_COUNT))
    if relation == "replies":
        src[::10], dst[::10] = dst[1::10], src[1::10]
    elif relation == "popularity":
        src, dst = (200 * rng.random((2, ROW_COUNT)) ** 3).astype(int)
    elif relation == "account numbers":
        src, dst = rng.integers(10**11, size=200)[[src, dst]]
    elif relation == "disjoint":
        dst += 1000
    return src, dst


def write_edges(tmp_path, names, relation, **columns):
    ends = dict(zip(names, generate_ids(relation), strict=True))
    table = pa.table(ends | {"ts": 1_700_000_000 + np.arange(ROW_COUNT)} | columns)
    pyarrow.csv.write_csv(table, tmp_path / "edges.csv")
    return tmp_path / "edges.csv", ReadSettings(map=(f"src={names[0]}", f"dst={names[1]}"))


def count_nodes(path, settings):
    edges = Events.concat(open_source(path, settings).read_batches()).edges
    return len({*edges["src"].to_pylist(), *edges["dst"].to_pylist()})


ONE_KIND = [
    (("src", "dst"), "independent"),
    (("from_account", "to_account"), "independent"),
    (("nameOrig", "nameDest"), "independent"),
    (("customer_id", "payee_id"), "independent"),
    (("rater", "ratee"), "independent"),
    (("node1", "node2"), "independent"),
    (("user_id", "friend_id"), "replies"),
    (("user_id", "friend_id"), "popularity"),
    (("client", "partner"), "account numbers"),
]


@pytest.mark.parametrize(("names", "relation"), ONE_KIND)
def test_edges_among_one_kind_are_read_without_kinds(tmp_path, names, relation):
    path, settings = write_edges(tmp_path, names, relation)
    assert suggest_read_settings(path, settings).settings.entity == ()
    assert count_nodes(path, settings) == 200


@pytest.mark.parametrize("relation", ["independent", "disjoint"])
def test_kinds_are_suggested_from_the_field_names(tmp_path, relation):
    devices = [f"d{index % 500}" for index in range(ROW_COUNT)]
    columns = {"deviceId": devices, "device_type": devices, "card": ["visa"] * ROW_COUNT}
    path, settings = write_edges(tmp_path, ("HolderNo", "to_shop_id"), relation, **columns)
    expected = ("holder=HolderNo", "shop=to_shop_id", "device=deviceId")
    assert suggest_read_settings(path, settings).settings.entity == expected


def test_reading_stops_if_two_kinds_are_numbered_alike(tmp_path):
    path, settings = write_edges(tmp_path, ("holder", "shop"), "independent")
    with pytest.raises(EgowatchError, match="pass --entity holder=holder --entity shop=shop"):
        count_nodes(path, settings)
    assert count_nodes(path, replace(settings, entity=("holder=holder", "shop=shop"))) == 400
    assert count_nodes(path, replace(settings, entity=("account=holder", "account=shop"))) == 200
