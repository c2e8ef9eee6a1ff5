import pytest

from egowatch.config.settings import load_settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import Events
from egowatch.snapshots.store import Store
from egowatch.stream.ingest.decoding.message_encoder import encode_messages
from egowatch.stream.ingest.sources import open_source

ENTITIES = ("card=src", "shop=dst", "device=Device ID")
PAYMENT = {"src": 7, "dst": 7, "ts": 1, "device_id": 7, "amount": 5}


def read_csv(tmp_path, text, **options):
    (tmp_path / "edges.csv").write_text(text)
    source = open_source(tmp_path / "edges.csv", load_settings(options).reading)
    return Events.concat(source.read_batches())


def test_equal_values_of_different_kinds_are_different_ids(decode_values):
    edges = decode_values(PAYMENT, PAYMENT | {"device_id": None}, entity=ENTITIES).edges
    assert edges["src"].to_pylist() == ["card:7"] * 2
    assert edges["dst"].to_pylist() == ["shop:7"] * 2
    assert edges["entity_device_id"].to_pylist() == ["device:7", None]
    assert [name for name in edges.column_names if name.startswith("num_")] == ["num_amount"]


@pytest.mark.parametrize("entity", [["card=From", "ip=Address"], ["card=0", "ip=3"]])
def test_field_is_resolved_through_map_and_column_positions(tmp_path, entity):
    text = "From,To,ts,Address\n1,2,1700000000,::1\n"
    edge = read_csv(tmp_path, text, map=["src=From", "dst=To"], entity=entity).edges.to_pylist()[0]
    assert (edge["src"], edge["dst"], edge["entity_address"]) == ("card:1", "2", "ip:::1")


def test_misspelt_field_is_an_error(tmp_path):
    with pytest.raises(EgowatchError, match="no field 'devise'; did you mean 'device'"):
        read_csv(tmp_path, "src,dst,ts,device\n1,2,1700000000,x\n", entity={"device": "devise"})


@pytest.mark.parametrize(
    ("entity", "message"),
    [
        (["card"], "expected KIND=FIELD"),
        (["a:b=src"], "expected KIND=FIELD"),
        (["card=src", "shop=src"], "src already has the kind card"),
        ([f"kind{index}=field{index}" for index in range(17)], "allows 16 kinds"),
    ],
)
def test_invalid_option_is_an_error(entity, message):
    with pytest.raises(EgowatchError, match=message):
        load_settings(entity=entity)


@pytest.mark.parametrize("table", ["nodes", "labels"])
def test_node_events_and_labels_name_their_kind(decode_values, table):
    def decode_ids(entity):
        records = [{"id": "shop:1"}, {"id": 2, "kind": "device"}, {"id": 3}]
        extra = {"ts": 1} | ({"label": 1} if table == "labels" else {})
        events = decode_values(*(record | extra for record in records), table=table, entity=entity)
        return events[table]["id"].to_pylist(), events.rejects["reason"].to_pylist()

    assert decode_ids((*ENTITIES, f"card={table}.id")) == (["shop:1", "device:2", "card:3"], [])
    assert decode_ids(("shop=src", "shop=dst", "device=device"))[0][2] == "shop:3"
    assert decode_ids(ENTITIES[1:])[0][2] == "3"
    ids, (reason,) = decode_ids(ENTITIES)
    assert ids == ["shop:1", "device:2"]
    assert f"could be a card or a shop: pass --entity KIND={table}.id" in reason


def test_inline_labels_identify_their_edge(decode_values):
    payments = [PAYMENT | {"y": 1}, PAYMENT | {"amount": 6, "y": 0}, PAYMENT | {"amount": 7}]
    events = decode_values(*payments, entity=ENTITIES, map=("label=y",), label_side="dst")
    assert events.labels["event_id"].to_pylist() == get_event_ids(events.edges).to_pylist()[:2]
    ids = events.labels.select(["id", "entity_src", "entity_dst", "entity_device_id"]).to_pylist()
    assert list(ids[0].values()) == ["shop:7", "card:7", "shop:7", "device:7"]


@pytest.mark.parametrize("message_format", ["json", "arrow"])
@pytest.mark.parametrize("published_entities", [ENTITIES, ()])
def test_published_events_get_one_prefix(decode_values, message_format, published_entities):
    payment = PAYMENT | {"event_id": "e1", "y": 1}
    expected = decode_values(payment, entity=ENTITIES, map=("label=y",))
    published = decode_values(payment, entity=published_entities, map=("label=y",))
    for table, column in (("edges", "dst"), ("labels", "id"), ("labels", "entity_dst")):
        messages = encode_messages(table, published[table], message_format)
        decoded = decode_values(*messages, table=table, entity=ENTITIES)[table]
        assert decoded[column].equals(expected[table][column])
        assert not published_entities or decoded.to_pylist() == expected[table].to_pylist()


def test_store_remembers_its_kinds_and_refuses_others(tmp_path):
    with Store(tmp_path / "store", create=True) as store:
        store.save_settings(load_settings(entity=["card=pan", "ip=IP"], map=["src=pan"]))
        kinds = store.get_settings().reading.entity_kinds
        assert (kinds.by_role, kinds.by_linked_field) == ({"src": "card"}, {"ip": "ip"})
        store.get_settings({"entity": ["ip=ip", "card=src", "card=labels.id"]})
        with pytest.raises(
            EgowatchError, match="made with --entity card=src --entity ip=ip, which cannot change"
        ):
            store.get_settings({"entity": ["account=src"]})
