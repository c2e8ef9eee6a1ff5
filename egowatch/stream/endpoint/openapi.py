"""The endpoint's paths, limits and OpenAPI description. docs/schemas/openapi.json is a copy."""

from typing import Any

import msgspec

from egowatch.stream.endpoint.replies import ErrorReply, Reply
from egowatch.stream.ingest.decoding import limits

SCORE_PATH, READY_PATH, OPENAPI_PATH = "/v1/score", "/v1/ready", "/v1/openapi.json"
MAX_BODY_BYTES = limits.MAX_RECORD_BYTES
MAX_LIST_LENGTH = 1000

_EVENT_SCHEMA = {
    "type": "object",
    "description": (
        "An edge event as on the topic, read with the service's --map, --entity and --derive."
        f" It has at most {limits.MAX_FIELD_COUNT} fields and {limits.MAX_NESTING_DEPTH} levels."
    ),
    "examples": [{"src": "card-7", "dst": "shop-2", "ts": "2025-03-01T12:00:00Z", "amount": 2400}],
}
_ERROR_DESCRIPTIONS = {
    "400": "The body is not JSON.",
    "401": "The token is missing or wrong.",
    "403": "No token is set, and the address is not loopback or the caller is a browser.",
    "408": "The body did not arrive in time.",
    "413": f"The body exceeds {MAX_BODY_BYTES} bytes, or the list {MAX_LIST_LENGTH} events.",
    "415": "The body is compressed.",
    "422": "An event is invalid, or does not satisfy --where.",
    "503": "The scorer could not be loaded in time.",
}


def build_description() -> dict[str, Any]:
    (reply, error), schemas = msgspec.json.schema_components(
        (Reply, ErrorReply), ref_template="#/components/schemas/{name}"
    )
    event = {"$ref": "#/components/schemas/Event"}
    errors = {code: _describe_body(text, error) for code, text in _ERROR_DESCRIPTIONS.items()}
    score_operation = {
        "operationId": "scoreEvents",
        "summary": "Score an event, or each event of a list independently. Nothing is stored.",
        "security": [{"token": []}, {}],
        "requestBody": _describe_body("One event, or a list.", _allow_list(event))
        | {"required": True},
        "responses": {"200": _describe_body("A reply for each event.", _allow_list(reply))}
        | errors,
    }
    ready_operation = {
        "operationId": "getReadiness",
        "summary": "Load the scorer if necessary, and report whether it has a model.",
        "responses": {
            "200": _describe_body("Requests get scores.", {"type": "object"}),
            "503": _describe_body("The scorer is loading, or there is no model.", error),
        },
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "egowatch", "version": "1"},
        "paths": {SCORE_PATH: {"post": score_operation}, READY_PATH: {"get": ready_operation}},
        "components": {
            "schemas": {"Event": _EVENT_SCHEMA} | schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _allow_list(schema: dict[str, Any]) -> dict[str, Any]:
    return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_LIST_LENGTH}]}


def _describe_body(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
