"""The published JSON Schemas accept and reject the same records as the decoder."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from egowatch.stream.ingest.decoding.fields import ROLES

SCHEMA_DIRECTORY = Path(__file__).parents[4] / "docs" / "schemas"
INVALID_VALUES = {
    "src": None,
    "dst": " ",
    "id": "x" * 1025,
    "ts": "soon",
    "label": 2,
    "event_id": 1.5,
}


@pytest.mark.parametrize("table", ["edges", "nodes", "labels"])
def test_schema_and_decoder_agree(decode_values, table):
    schema = json.loads((SCHEMA_DIRECTORY / f"{table[:-1]}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    mapped_only_roles = set() if table == "labels" else {"label", "known_at"}
    assert set(schema["properties"]) - {"features"} == set(ROLES[table]) - mapped_only_roles
    for example in schema["examples"]:
        incomplete_records = [
            {key: value for key, value in example.items() if key != name} for name in example
        ]
        invalid_records = [
            example | {name: value} for name, value in INVALID_VALUES.items() if name in example
        ]
        assert Draft202012Validator(schema).is_valid(example)
        for record in (example, example | {"is_fraud": 1}, *incomplete_records, *invalid_records):
            is_accepted = len(decode_values(record, table=table)[table]) == 1
            assert is_accepted == Draft202012Validator(schema).is_valid(record), record
