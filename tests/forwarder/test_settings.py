"""Reading llm-engine's file, and saying what is wrong with it."""

import base64
import json

import pytest
import yaml

from capq.config.document import ConfigError
from capq.config.sources import Override
from capq.forwarder.loading import load
from capq.forwarder.pools import config_for
from capq.forwarder.settings import Settings
from tests.forwarder.support import SAMPLE


def sets(*assignments):
    pairs = (assignment.split("=", 1) for assignment in assignments)
    return [Override(tuple(key.split(".")), value, "--set") for key, value in pairs]


def test_the_file_becomes_one_replica_without_a_queue():
    config = config_for(load(SAMPLE, [], {}))
    (pool,) = config.pools.values()
    assert [replica.url for replica in pool.replicas] == ["http://localhost:5005"]
    assert (pool.capacity, pool.max_waiting, pool.health.path) == (100, 0, "/readyz")
    assert (config.frontend.port, config.frontend.drain_timeout) == (5000, 600)


@pytest.mark.parametrize("root", [None, "forwarder", "any_name"])
@pytest.mark.parametrize("prefix", ["", "forwarder."])
def test_the_top_key_is_optional_in_the_file_and_in_set(tmp_path, root, prefix):
    tree = yaml.safe_load(SAMPLE.read_text())["forwarder"] | {"passthrough": {"user_port": 5005}}
    (path := tmp_path / "forwarder.json").write_text(json.dumps({root: tree} if root else tree))
    settings = load(
        path, sets(f"{prefix}sync.forward_http_status=False", f"{prefix}sync.batch_route=null"), {}
    )
    assert (settings.sync.forward_http_status, settings.stream.predict_route) == (False, "/stream")


def test_the_variable_beats_the_file_and_set():
    flags = sets("sync.serialize_results_as_string=true")
    settings = load(SAMPLE, flags, {"SERIALIZE_RESULTS_AS_STRING": " False "})
    assert not settings.sync.serialize_results_as_string


@pytest.mark.parametrize("variable", ["BASE_PATH", "ENDPOINT_CONFIG_LOCATION"])
def test_hooks_come_from_the_endpoint_config_and_reach_the_workers(tmp_path, variable):
    fields = {
        "endpoint_name": "echo",
        "bundle_name": "not read",
        "post_inference_hooks": ["Callback"],
        "default_callback_url": "https://hooks.example/done",
        "default_callback_auth": {"kind": "basic", "username": "ops", "password": "ours"},
    }
    (path := tmp_path / "endpoint_config").write_bytes(base64.b64encode(json.dumps(fields).encode()) + b"\n")
    environment = {variable: str(tmp_path if variable == "BASE_PATH" else path)}
    settings = load(SAMPLE, sets("hooks.endpoint_name=ours", "frontend.host=[::]"), environment)
    hooks = settings.hooks
    assert (hooks.calls_back, hooks.logs, hooks.endpoint_name) == (True, False, "ours")
    assert (hooks.default_callback_auth.password, settings.frontend.host) == ("ours", "::")
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("use_grpc", "use_gprc", ":6: sync.use_gprc: unknown key; did you mean `use_grpc`?"),
        ("100", "lots", ":2: max_concurrency: expected a whole number, not 'lots'"),
        ("use_grpc: false", "use_grpc: true", ":6: sync.use_grpc: the service must speak HTTP"),
        ("null", "/batch", ":9: sync.batch_route: batches are not supported"),
        ("localhost", "localhost:80", ":5: sync.user_hostname: expected a host alone"),
        ("  stream:", "stream:", ":14: stream: this belongs under `forwarder:`"),
    ],
)
def test_a_bad_file_gets_the_line_the_key_and_the_fix(tmp_path, old, new, message):
    (path := tmp_path / "bad.yaml").write_text(SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(ConfigError) as caught:
        load(path, [], {})
    assert str(caught.value).startswith(f"{path}{message}")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["user_port=1"], "did you mean `sync.*user_port` or `stream.*user_port`"),
        (["sync.wrap_response=flase"], "expected true or false"),
        (["hooks.allowed_callback_hosts=https://hooks.example"], "with no scheme, path or wildcard"),
        (["hooks.post_inference_hooks=logging"], "the logging hook needs a sink"),
        (["hooks.log_sink=no/such/folder/records"], "cannot write to"),
        (["stream.user_port=1", "stream.routes=/predict"], "/predict would go both to"),
    ],
)
def test_a_bad_set_gets_the_fix(assignments, message):
    with pytest.raises(ConfigError, match=rf"^--set: .*{message}"):
        load(SAMPLE, sets(*assignments), {})


def test_an_empty_file_is_refused(tmp_path):
    (path := tmp_path / "empty.yaml").touch()
    with pytest.raises(ConfigError, match="expected `forwarder:`"):
        load(path, [], {})


def test_the_section_for_the_celery_worker_is_ignored(tmp_path):
    sync = yaml.safe_load(SAMPLE.read_text())["forwarder"]["sync"]
    (path := tmp_path / "sync.yaml").write_text(json.dumps({"forwarder": {"sync": sync, "async": sync}}))

    settings = load(path, sets("forwarder.async.user_port=1", "async.unheard_of=1"), {})

    assert [service.url for service in settings.services] == ["http://localhost:5005"]
    assert Settings.model_validate_json(settings.model_dump_json()).services == settings.services
