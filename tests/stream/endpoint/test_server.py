"""The endpoint of real service processes."""

import http.client
import json
import os
import signal
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import pytest

from egowatch import Scorer
from egowatch.stream.endpoint import openapi
from tests.live import KAFKA_MARKS, ProcessLauncher, wait_until

TOKEN = "a-token-of-some-length"
READING_ARGUMENTS = ["--map=src=card", "--map=dst=shop", "--map=ts=when", "--entity=card=card"]
READING_ARGUMENTS += ["--entity=shop=shop", "--entity=device=device"]


def send_request(service, body=None, headers=None, path=openapi.SCORE_PATH):
    """POST `body`, or GET without one. Return the status and the decoded body."""
    port = urlsplit(service.wait_for_log("started")["http"]).port
    connection = http.client.HTTPConnection("127.0.0.1", port)
    content = json.dumps(body) if isinstance(body, dict | list) else body
    try:
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        response = connection.getresponse()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.load(response) if is_json else response.read().decode()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def score_role(prefix_run, tmp_path_factory):
    with ProcessLauncher(tmp_path_factory.mktemp("role")) as launch:
        service = launch("run", "--role", "score", "--store", prefix_run)
        wait_until(lambda: send_request(service, path="/readyz")[0] == 200, service)
        yield service
        service.stop_process()


def test_replies_equal_the_scorers_and_match_the_description(score_role, prefix_run, later_events):
    with Scorer(prefix_run) as scorer:
        expected = [scorer.score_event(event) for event in later_events]
    assert send_request(score_role, later_events[0]) == (200, expected[0])
    assert send_request(score_role, later_events) == (200, expected)
    assert send_request(score_role, []) == (200, [])
    _, description = send_request(score_role, path=openapi.OPENAPI_PATH)
    jsonschema.validate(expected[0], description | {"$ref": "#/components/schemas/Reply"})
    documented = Path(__file__).parents[3] / "docs/schemas/openapi.json"
    assert description == json.loads(documented.read_text())


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        ("{", {}, 400, "not valid JSON"),
        ("[" * 100_000, {}, 400, "nesting depth"),
        ('{"a":' * 20 + "1" + "}" * 20, {}, 422, "nesting depth"),
        ("7", {}, 422, "not a JSON object"),
        ({"card": 1, "when": 0}, {}, 422, "dst is missing"),
        ([{}] * 1001, {}, 413, "the limit is 1000"),
        ("", {"Content-Length": str(10**10)}, 413, "1048576 bytes"),
        ((b" " * 2**16 for _ in range(17)), {}, 413, "1048576 bytes"),
        ("{}", {"Content-Encoding": "gzip"}, 415, "compressed"),
        ("{}", {"Origin": "https://example.com"}, 403, "browsers"),
        ("{}", {"Host": "example.com"}, 403, "Host header"),
        (None, {}, 405, "Method Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_an_invalid_request_gets_a_json_error(score_role, body, headers, status, message):
    actual_status, reply = send_request(score_role, body, headers)
    assert actual_status == status
    assert message in reply["error"]


def test_an_error_in_a_list_has_the_events_index(score_role, later_events):
    status, reply = send_request(score_role, [later_events[0], {"card": 1}])
    assert (status, reply["index"]) == (422, 1)


def test_the_role_needs_a_token_beyond_loopback(egowatch, prefix_run):
    arguments = ["run", "--role", "score", "--store", prefix_run, "--http-host", "0.0.0.0"]
    assert "requires a token" in egowatch(*arguments).assert_failure()
    short_token = {"EGOWATCH_SCORE_TOKEN": "short"}
    assert "at least 16" in egowatch(*arguments, env=short_token).assert_failure()


class TestService:
    pytestmark = KAFKA_MARKS

    def test_without_a_token_a_public_address_serves_only_monitoring(
        self, egowatch, topics, tmp_path
    ):
        topics.create_topics(edges=1)
        service = egowatch("run", *topics.options, "--store", tmp_path / "s", "--http-host=0.0.0.0")
        assert send_request(service, path="/healthz") == (200, "ok\n")
        status, reply = send_request(service, {})
        assert status == 403
        assert "EGOWATCH_SCORE_TOKEN" in reply["error"]

    def test_the_service_scores_with_the_events_that_it_has_read(
        self, egowatch, topics, run_copy, later_events, tmp_path
    ):
        topics.create_topics(edges=1)
        (token_path := tmp_path / "token").write_text(TOKEN + "\n")
        arguments = ["run", *topics.options, "--store", run_copy, *READING_ARGUMENTS]
        service = egowatch(*arguments, env={"EGOWATCH_SCORE_TOKEN_FILE": str(token_path)})
        event = later_events[-1] | {"card": "new", "amount": 90_000}
        assert send_request(service, event)[0] == 401
        assert send_request(service, event, {"Authorization": f"Bearer {TOKEN}x"})[0] == 401

        def get_reasons():
            status, reply = send_request(service, event, {"Authorization": f"Bearer {TOKEN}"})
            assert status == 200
            return {(reason["usual_for"], reason["usual"]) for reason in reply["reasons"]}

        assert ("this card", 40) not in get_reasons()
        topics.send_messages("edges", [later_events[0] | {"card": "new", "amount": 40}])
        wait_until(lambda: ("this card", 40) in get_reasons(), service)
        _, metrics = send_request(service, path="/metrics")
        assert 'egowatch_score_request_seconds_count{status="401"} 2' in metrics
        assert "egowatch_messages_total 1" in metrics

        os.kill(service.wait_for_log("endpoint started")["endpoint_pid"], signal.SIGKILL)
        service.wait_for_log("endpoint died")
        assert ("this card", 40) in get_reasons()
        service.stop_process()
