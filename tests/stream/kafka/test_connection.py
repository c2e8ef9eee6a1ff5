import pytest
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from egowatch.config.settings import get_option_flag, load_settings
from egowatch.errors import EgowatchError
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from tests.live import KAFKA_MARKS, KEY_PASSWORD, PASSWORD, wait_until
from tests.live_streams import read_stored_rows, write_payment_days

pytestmark = KAFKA_MARKS


@pytest.fixture
def auth_options(broker, certificates):
    """The connection options for each authentication method."""
    ca_options = {"tls_ca": str(certificates / "ca.pem")}
    sasl_options = ca_options | {
        "bootstrap": broker.get_address("SASL_SSL"),
        "sasl_username": "analyst",
    }
    mutual_tls_options = {
        "tls_cert": str(certificates / "client.pem"),
        "bootstrap": broker.get_address("SSL"),
    }
    return {
        "plain": sasl_options,
        "scram": sasl_options | {"sasl_mechanism": "SCRAM-SHA-512"},
        "mutual": ca_options | mutual_tls_options | {"tls_key": str(certificates / "client.key")},
    }


@pytest.mark.parametrize("auth_method", ["plain", "scram", "mutual"])
def test_both_clients_authenticate_and_no_secret_is_stored_or_logged(
    egowatch, auth_options, topics, tmp_path, auth_method
):
    config_path, store_path = tmp_path / "egowatch.toml", tmp_path / "store"
    settings = auth_options[auth_method] | {"topic_prefix": topics.prefix}
    config_path.write_text("".join(f'{name} = "{value}"\n' for name, value in settings.items()))
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    env = {
        "EGOWATCH_SASL_PASSWORD_FILE": str(tmp_path / "password"),
        "EGOWATCH_TLS_KEY_PASSWORD": KEY_PASSWORD,
    }
    egowatch(
        "publish", write_payment_days(tmp_path, [0]), "--config", config_path, env=env
    ).assert_success()
    topics.send_messages("edges", [b"invalid"])
    service = egowatch(
        "run", "--store", store_path, "--config", config_path, "--until-caught-up", env=env
    )
    service.assert_success()

    assert len(read_stored_rows(store_path)) == 60
    assert wait_until(lambda: topics.read_messages("rejects"))
    file_contents = [path.read_bytes() for path in store_path.rglob("*") if path.is_file()]
    for content in (*file_contents, service.stderr_text.encode()):
        assert PASSWORD.encode() not in content and KEY_PASSWORD.encode() not in content


@pytest.mark.parametrize(
    ("auth_method", "overrides", "expected_message"),
    [
        ("plain", {"sasl_username": "nobody"}, "authentication failed for nobody"),
        ("scram", {"password": "wrong-secret"}, "wrong user or password"),
        ("plain", {"password": "wrong-secret"}, "wrong user or password"),
        ("plain", {"password": ""}, "set EGOWATCH_SASL_PASSWORD"),
        ("plain", {"sasl_mechanism": "SCRAM-SHA-256"}, "does not support --sasl-mechanism"),
        ("plain", {"tls_ca": None}, "certificate is not trusted"),
        ("plain", {"tls_ca": "absent.pem"}, "cannot load --tls-ca"),
        ("plain", {"tls_ca": None, "sasl_username": None}, "check that the broker uses PLAINTEXT"),
        ("mutual", {"tls_cert": None, "tls_key": None}, "--tls-cert if it requires mutual TLS"),
        ("mutual", {"password": "wrong-secret"}, "EGOWATCH_TLS_KEY_PASSWORD"),
    ],
)
def test_authentication_failure_reports_its_cause(
    auth_options, monkeypatch, auth_method, overrides, expected_message
):
    options = auth_options[auth_method] | overrides
    password = options.pop("password", None)
    monkeypatch.setenv("EGOWATCH_SASL_PASSWORD", PASSWORD if password is None else password)
    monkeypatch.setenv("EGOWATCH_TLS_KEY_PASSWORD", password or KEY_PASSWORD)
    with pytest.raises(EgowatchError, match=expected_message) as error_info:
        Connection(load_settings(options).kafka).check_connectivity()
    assert "wrong-secret" not in str(error_info.value)


def test_topic_without_describe_permission_is_an_authorisation_error(
    auth_options, topics, monkeypatch
):
    topics.create_topics(edges=1)
    resource = ResourcePattern(ResourceType.TOPIC, topics["edges"])
    with topics.create_admin_client() as admin:
        admin.create_acls([ACL("User:x", "*", ACLOperation.ALL, ACLPermissionType.ALLOW, resource)])
    monkeypatch.setenv("EGOWATCH_SASL_PASSWORD", PASSWORD)
    settings = load_settings(auth_options["plain"], topic_prefix=topics.prefix).kafka
    with Admin(Connection(settings)) as admin, pytest.raises(EgowatchError, match="not authorised"):
        wait_until(lambda: not admin.list_input_partitions())


def test_topic_without_read_permission_exits_with_an_authorisation_error(
    egowatch, auth_options, topics, tmp_path
):
    topics.create_topics(edges=1)
    resource = ResourcePattern(ResourceType.TOPIC, topics["edges"])
    describe_acl = ACL(
        "User:analyst", "*", ACLOperation.DESCRIBE, ACLPermissionType.ALLOW, resource
    )
    with topics.create_admin_client() as admin:
        admin.create_acls([describe_acl])
    options = [f"{get_option_flag(name)}={value}" for name, value in auth_options["plain"].items()]
    options += ["--topic-prefix", topics.prefix, "--store", tmp_path / "store"]
    service = egowatch("run", *options, env={"EGOWATCH_SASL_PASSWORD": PASSWORD})
    assert "not authorised for the topic" in service.assert_failure()
