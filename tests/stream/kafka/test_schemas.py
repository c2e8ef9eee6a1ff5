import base64
import io
import json
import threading
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID

import fastavro
import pytest

from egowatch.config.settings import load_settings
from egowatch.errors import EgowatchError, UnavailableError
from egowatch.stream.kafka.schemas import SchemaRegistry
from tests.live import wait_until
from tests.live_streams import build_edge, read_status, read_stored_rows

MONEY_SCHEMA = {"type": "fixed", "name": "Money", "size": 8, "logicalType": "decimal"}
MONEY_SCHEMA |= {"precision": 12, "scale": 2}
PAYMENT_SCHEMA = {
    "type": "record",
    "name": "Payment",
    "fields": [
        {"name": "src", "type": "string"},
        {"name": "dst", "type": "long"},
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "amount", "type": ["null", "Money"]},
    ],
}
REFERENCE = {"name": "Money", "subject": "money", "version": 1}
RESPONSES_BY_PATH = {
    "/schemas/ids/1": {"schema": json.dumps(PAYMENT_SCHEMA), "references": [REFERENCE]},
    "/schemas/ids/2": {"schema": "{}", "schemaType": "JSON"},
    "/schemas/ids/3": {"schema": 'syntax = "proto3";', "schemaType": "PROTOBUF"},
    "/schemas/ids/5": {"schema": json.dumps(MONEY_SCHEMA | {"precision": 99})},
    "/schemas/ids/6": {
        "schema": json.dumps(PAYMENT_SCHEMA),
        "references": [REFERENCE | {"version": 2}],
    },
    "/subjects/money/versions/1": {"schema": json.dumps(MONEY_SCHEMA), "id": 9} | REFERENCE,
}
ID_TYPES = {
    "uuid": {"type": "fixed", "name": "Uuid", "size": 16, "logicalType": "uuid"},
    "decimal": {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 4},
    "fixed": {"type": "fixed", "name": "Hash", "size": 2},
    "bytes": "bytes",
    "variable_scale": {
        "type": "record",
        "name": "VariableScaleDecimal",
        "fields": [{"name": "scale", "type": "int"}, {"name": "value", "type": "bytes"}],
    },
}
IDS_SCHEMA = {
    "type": "record",
    "name": "Ids",
    "fields": [{"name": name, "type": avro_type} for name, avro_type in ID_TYPES.items()],
}
RESPONSES_BY_PATH["/schemas/ids/7"] = {"schema": json.dumps(IDS_SCHEMA)}
PAYMENT_TIME = datetime(2024, 3, 18, 12, tzinfo=UTC)


class MockRegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        response = RESPONSES_BY_PATH.get(self.path.partition("?")[0])
        status_code = self.server.forced_status or (200 if response else 404)
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'ann:secret').decode()}":
            status_code = 401
        error_body = {"error_code": 100 * status_code + 3, "message": "no"}
        body = response if status_code == 200 else error_body
        if status_code == 404 and self.path.startswith("/subjects"):
            body["error_code"] = 40402
        if self.path.startswith(f"/schemas/ids/{2**31}"):
            body["error_code"] = 404
        self.send_response(status_code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry_server(monkeypatch):
    monkeypatch.setenv("EGOWATCH_REGISTRY_PASSWORD", "secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockRegistryHandler) as http_server:
        http_server.forced_status = None
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield http_server
        http_server.shutdown()


def create_registry(url, username="ann"):
    return SchemaRegistry(load_settings(schema_registry=url, registry_username=username))


def frame_message(schema_id, body):
    return b"\0" + schema_id.to_bytes(4) + body


def encode_avro_payment():
    named_schemas, body = {}, io.BytesIO()
    fastavro.parse_schema(MONEY_SCHEMA, named_schemas)
    payment = {"src": "avro", "dst": 7, "ts": PAYMENT_TIME, "amount": Decimal("12.50")}
    fastavro.schemaless_writer(body, fastavro.parse_schema(PAYMENT_SCHEMA, named_schemas), payment)
    return frame_message(1, body.getvalue())


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"\0\0", "too short"),
        (frame_message(1, b"\xff\xff"), "does not match Avro schema 1"),
        (frame_message(3, b""), "PROTOBUF"),
        (frame_message(4, b"{}"), "has no schema 4"),
        (frame_message(2**31, b"{}"), "has no schema 2147483648"),
        (frame_message(5, b""), "Avro schema is invalid"),
        (frame_message(6, b""), "has no schema money"),
    ],
)
def test_invalid_message_raises_value_error(registry_server, message, reason):
    with pytest.raises(ValueError, match=reason):
        create_registry(registry_server.url).deserialise_message(message)


def test_avro_ids_have_the_text_that_they_have_in_parquet(registry_server):
    uuid, body = "123e4567-e89b-12d3-a456-426614174000", io.BytesIO()
    record = {"uuid": UUID(uuid).bytes, "decimal": Decimal(10**22 + 1), "fixed": b"ab"}
    record |= {"bytes": b"\xff\x01", "variable_scale": {"scale": 2, "value": b"\xfe\xd4"}}
    fastavro.schemaless_writer(body, IDS_SCHEMA, record)
    message = frame_message(7, body.getvalue())
    assert json.loads(create_registry(registry_server.url).deserialise_message(message)) == {
        "uuid": uuid,
        "decimal": "10000000000000000000001",
        "fixed": "6162",
        "bytes": "ff01",
        "variable_scale": "-3",
    }


def test_registry_failure_raises_service_error(registry_server):
    with pytest.raises(EgowatchError, match="status 401"):
        create_registry(registry_server.url, "bob").deserialise_message(encode_avro_payment())
    registry_server.forced_status = 503
    with pytest.raises(UnavailableError):
        create_registry(registry_server.url).deserialise_message(encode_avro_payment())


@pytest.mark.parametrize("url_prefix", ["http://", "", "http://127.0.0.1:1,http://"])
def test_password_in_url_is_rejected_and_not_in_error_message(url_prefix):
    with pytest.raises(EgowatchError, match="must not contain credentials") as error_info:
        create_registry(f"{url_prefix}ann:secret@127.0.0.1:1", None)
    assert "secret" not in str(error_info.value)


@pytest.mark.kafka
@pytest.mark.xdist_group("kafka")
def test_avro_and_json_are_stored_after_registry_recovers(
    egowatch, registry_server, topics, tmp_path
):
    topics.create_topics(edges=1)
    json_body = json.dumps(build_edge(0, src="json")).encode()
    topics.send_messages(
        "edges", [frame_message(2, json_body), encode_avro_payment(), frame_message(4, json_body)]
    )
    registry_server.forced_status, store_path = 503, tmp_path / "store"
    options = [
        "--schema-registry",
        registry_server.url,
        "--registry-username",
        "ann",
        "--until-caught-up",
    ]
    env = {"EGOWATCH_REGISTRY_PASSWORD": "secret"}
    service = egowatch("run", "--store", store_path, *topics.options, *options, env=env)
    wait_until(lambda: service.find_logs("waiting"), service)
    registry_server.forced_status = None
    service.assert_success()

    rows = [(row["src"], row["dst"], row["num_amount"]) for row in read_stored_rows(store_path)]
    assert rows == [("json", "b", None), ("avro", "7", 12.5)]
    assert read_stored_rows(store_path)[1]["ts"] == PAYMENT_TIME
    assert read_status(store_path).counts["rejects"] == 1
