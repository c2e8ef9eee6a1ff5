import csv
import json
import re
import shlex

import pytest

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.fields import parse_map
from egowatch.stream.ingest.decoding.inventory import FieldInventory
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.sources import open_source

AMOUNTS = [round(1.37**power, 2) for power in range(30)]


def build_records(values, field="v"):
    return [{"src": "a", "dst": "b", "ts": ts, field: value} for ts, value in enumerate(values)]


def write_records(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    return path


def read_events(path, **options):
    return Events.concat(open_source(path, ReadSettings(**options)).read_batches())


def parse_derive_options(message):
    return tuple(shlex.split(message[message.index("--derive") :])[1::2])


def decode_values(decoder, values, field="v"):
    messages = [json.dumps(record).encode() for record in build_records(values, field)]
    return decoder.decode_messages("edges", messages, str)


def swap_separators(text, group_separator="."):
    return text.translate({ord(","): group_separator, ord("."): ","})


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    ("format_value", "scale"),
    [
        (lambda value: f"USD {value:,.2f}", 1),
        (lambda value: f"-R$ {swap_separators(f'{value:,.2f}')}", -1),
        (lambda value: swap_separators(f"{value:,.2f}\xa0zł", "\xa0"), 1),
        (lambda value: f"CHF {value:,.2f}".replace(",", "'"), 1),
        (lambda value: f"(Rs. {value:.2f})", -1),
        (lambda value: f"{value:.2f} DR", -1),
        (lambda value: f"{value * 100:.0f}ms", 100),
        (lambda value: f"{value:.2f} K" if value > 9 else f"{value * 1000:.0f}", 1000),
        (lambda value: f"'{value:.2f}'", 1),
    ],
)
def test_marked_numbers_stop_and_the_given_expression_reads_them(
    tmp_path, suffix, format_value, scale
):
    records = build_records([*map(format_value, AMOUNTS), "N/A"], "Net Value")
    path = write_records(tmp_path / f"edges{suffix}", records)
    with pytest.raises(EgowatchError, match="'Net Value' holds numbers with marks") as error:
        read_events(path)
    *values, missing = (
        read_events(path, derive=parse_derive_options(str(error.value)))
        .edges["num_net_value"]
        .to_pylist()
    )
    assert values == pytest.approx([scale * amount for amount in AMOUNTS])
    assert missing is None


@pytest.mark.parametrize(
    "template",
    [
        "C{0}",
        "'{0}'",
        "Store {0}",
        "MCC {0}",
        "v1.{0}",
        "E{0}.65",
        "10.0.0.{0}",
        "{0}-{0}",
        "${0}+",
    ],
)
def test_codes_are_text(tmp_path, template):
    values = [template.format(number) for number in range(10, 60)]
    events = read_events(write_records(tmp_path / "edges.jsonl", build_records(values)))
    assert events.edges["text_v"].to_pylist() == values


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("invalid", ["pending", "1.5 M"])
def test_text_in_a_numeric_field_is_rejected_by_name(tmp_path, suffix, invalid):
    path = write_records(tmp_path / f"edges{suffix}", build_records([invalid, *AMOUNTS], "fee"))
    events = read_events(path)
    assert events.edges["num_fee"].to_pylist() == AMOUNTS
    assert "text_fee" not in events.edges.column_names
    (reason,) = events.rejects["reason"].to_pylist()
    assert reason.startswith("fee is not a number")
    mended = read_events(path, derive=parse_derive_options(reason)).edges
    assert mended[-1][0].as_py() == {"pending": "#pending", "1.5 M": 1.5e6}[invalid]


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("age", ["1", "2", "03", "U"] * 10),
        ("zip", [*map(str, range(10_000, 10_099)), "SW1A 1AA"]),
        ("channel", ["web", "app", "7", "true", "web"]),
    ],
)
def test_numbers_among_codes_keep_their_text(tmp_path, field, values):
    edges = read_events(write_records(tmp_path / "edges.csv", build_records(values, field))).edges
    assert edges[f"text_{field}"].to_pylist() == values
    assert f"num_{field}" not in edges.column_names


def test_types_persist_across_batches_and_restarts_until_derive_changes():
    inventory = FieldInventory.from_json(None, ReadSettings())
    decoder = MessageDecoder(ReadSettings(), inventory=inventory)
    decode_values(decoder, AMOUNTS * 4, "fee")
    decode_values(decoder, ["web"] * 100, "channel")

    def restart_decoder(settings):
        stored = json.loads(json.dumps(inventory.to_json()))
        return MessageDecoder(settings, inventory=FieldInventory.from_json(stored, settings))

    for later_decoder in (decoder, restart_decoder(ReadSettings())):
        assert len(decode_values(later_decoder, ["web"] * 200, "fee").rejects) == 200
        assert decode_values(later_decoder, [7], "channel").edges["text_channel"][0].as_py() == "7"
    changed_decoder = restart_decoder(ReadSettings(derive=("channel=length(channel)",)))
    assert decode_values(changed_decoder, ["web"], "channel").edges["num_channel"][0].as_py() == 3


def test_marks_reject_messages_only_until_the_stream_is_established():
    inventory = FieldInventory.from_json(None, ReadSettings())
    decoder = MessageDecoder(ReadSettings(), inventory=inventory)
    for _ in range(2):
        rejects = decode_values(decoder, ["$5.00"] * 100, "tip").rejects
        assert rejects["fixable_cause"].to_pylist() == ["marked_numbers"] * 100
    decode_values(decoder, AMOUNTS * 4)
    assert len(decode_values(decoder, ["$5.00"], "tip").edges) == 1
    assert "--derive" in inventory.types["edges"]["tip"].note


@pytest.mark.parametrize("marker", ["\\N", "NULL", "None", "nan", "#N/A", " undefined "])
def test_a_null_marker_is_never_an_id(tmp_path, marker):
    records = [
        {"src": src, "dst": "Nan", "ts": 1, "event_id": marker, "device": marker}
        for src in (marker, "a")
    ]
    events = read_events(write_records(tmp_path / "edges.csv", records), entity=("device=device",))
    assert events.edges.drop_columns(["ts", "kind"]).to_pylist() == [
        {"src": "a", "dst": "Nan", "event_id": None}
    ]
    assert events.rejects["reason"][0].as_py().startswith("src is missing")


def test_two_fields_for_one_role_are_an_error():
    assert len(parse_map(["src=From", "src=from", "edges.src=Payer"])) == 2
    with pytest.raises(EgowatchError, match="--map src=From and --map src=Payer"):
        parse_map(["src=From", "src=Payer"])


@pytest.mark.parametrize(
    ("table", "edge_template", "other_template", "difference"),
    [
        ("labels", "0xab{0}", "0xAB{0}", "letter case"),
        ("nodes", "00{0}", "{0}", "leading zeros"),
        ("labels", "0xab{0}", "ab{0}", "a 0x prefix"),
        ("labels", "DE12 3456 {0}", "DE123456{0}", "hyphens, spaces"),
    ],
)
def test_ids_that_two_tables_spell_differently_stop(
    tmp_path, table, edge_template, other_template, difference
):
    edges = [{"Payer": edge_template.format(row), "dst": "b", "ts": row} for row in range(1, 30)]
    others = [{"id": other_template.format(row), "ts": 1, "label": 1} for row in range(1, 9)]
    write_records(tmp_path / "edges.csv", edges)
    write_records(tmp_path / f"{table}.csv", others)
    mapping = ("src=Payer", "label=label")
    with pytest.raises(EgowatchError, match=re.escape(difference)) as error:
        read_events(tmp_path, map=mapping)
    events = read_events(tmp_path, map=mapping, derive=parse_derive_options(str(error.value)))
    assert events[table]["id"].to_pylist() == events.edges["src"].to_pylist()[:8]
