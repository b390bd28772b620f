"""What the Helm chart renders, and which values it refuses. These need no API server."""

import re

import kubernetes_validate
import pytest
import yaml

from capq.config.sources import Sources
from testbed.outside.deployment import DEPLOY, longest_drain_s
from testbed.outside.helm import HelmError, helm, rendered

ONE_VALUE = {"engines": {"service": "vllm"}}
CUSTOM_KINDS = {"HTTPRoute", "PodMonitor", "ScaledObject"}
POD = {
    "env": [{"name": "A", "value": "1"}],
    "envFrom": [{"configMapRef": {"name": "more"}}],
    "volumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
    "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
    "podAnnotations": {"a": "1"},
    "podLabels": {"team": "ml"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    "priorityClassName": "high",
}
TLS = {"cert": "/tls/tls.crt", "key": "/tls/tls.key"}
EVERYTHING = {
    "engines": {"selector": {"app": "vllm"}, "port": "api", "pool": "chat"},
    "config": {
        "pools": {
            "chat": {"capacity": 32, "max_waiting": 1_000_000},
            "rare": {
                "models": ["rare"],
                "discovery": {"kubernetes": {"service": "rare", "namespace": "far"}},
                "timeouts": {"queue": "1h"},
            },
            "busy": {"replicas": ["http://busy:8000"]},
        },
        "tenants": {"web": {"keys": ["${WEB_KEY}"]}},
        "broker": {"tls": TLS},
        "frontend": {"workers": 2, "tls": TLS},
    },
    "imagePullSecrets": [{"name": "registry"}],
    "store": {"kind": "postgres", "postgres": {"existingSecret": "db"}},
    "broker": POD,
    "frontend": POD | {"drainTimeoutSeconds": 3600},
    "service": {"type": "LoadBalancer", "port": 443},
    "ingress": {"enabled": True, "className": "nginx", "hosts": ["llm.example.com"]},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "keda": {
        "scaledObjects": {
            "vllm": {"maxReplicaCount": 8},
            "rare": {"pool": "rare", "namespace": "far", "role": "decode", "maxReplicaCount": 2},
            "busy": {"pool": "busy", "minReplicaCount": 1, "maxReplicaCount": 4},
        }
    },
    "extraObjects": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{ .Release.Name }}"}}],
}


@pytest.fixture(scope="module")
def everything():
    return rendered(EVERYTHING, release="prod")


def settings_in(objects, name, folder):
    ((file, text),) = objects["ConfigMap", name]["data"].items()
    (folder / file).write_text(text)
    return Sources(folder / file, environment={"WEB_KEY": "a-key-of-the-web-tenant"}).load()


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]


@pytest.mark.parametrize("values", [ONE_VALUE, EVERYTHING], ids=["one value", "everything"])
def test_it_passes_lint_and_the_strict_schemas(values):
    helm("lint", "--strict", values=values)
    objects = rendered(values)

    assert {kind for kind, _ in objects} & CUSTOM_KINDS == (CUSTOM_KINDS if values is EVERYTHING else set())
    for each in objects.values():
        if each["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(each, "1.34", strict=True)


def test_the_settings_load_and_frontends_get_only_their_own(everything, tmp_path):
    broker = settings_in(everything, "prod-capq-broker", tmp_path)
    frontend = settings_in(everything, "prod-capq-frontend", tmp_path)

    chat = broker.pools["chat"]
    assert (chat.capacity, chat.max_waiting, list(broker.tenants)) == (32, 1_000_000, ["web"])
    assert everything["Service", chat.discovery.kubernetes.service]["spec"]["selector"] == {"app": "vllm"}
    assert (frontend.frontend.workers, frontend.pools, frontend.tenants) == (2, {}, {})
    assert frontend.frontend.broker == "prod-capq-broker:7771"
    grace_s = pod_of(everything, "prod-capq-frontend")["spec"]["terminationGracePeriodSeconds"]
    assert grace_s > longest_drain_s(frontend) > 3600


@pytest.mark.parametrize("role", ["broker", "frontend"])
def test_each_value_for_a_pod_reaches_it(everything, role):
    pod = pod_of(everything, f"prod-capq-{role}")
    (container,) = pod["spec"]["containers"]
    found = pod["spec"] | container | {f"pod{key.title()}": value for key, value in pod["metadata"].items()}

    for key, value in POD.items():
        if isinstance(value, dict):
            assert value.items() <= found[key].items()
        else:
            assert found[key][-len(value) :] == value
    probe = container["readinessProbe"]
    assert "tcpSocket" in probe if role == "broker" else probe["httpGet"]["scheme"] == "HTTPS"


def test_keda_is_sent_to_the_scaler_and_pools_that_scale_to_zero_wait(everything, tmp_path):
    config = settings_in(everything, "prod-capq-broker", tmp_path)
    (trigger,) = everything["ScaledObject", "rare"]["spec"]["triggers"]
    (port,) = everything["Service", "prod-capq-scaler"]["spec"]["ports"]
    (container,) = pod_of(everything, "prod-capq-broker")["spec"]["containers"]

    address = f"prod-capq-scaler.models.svc:{port['port']}"
    assert trigger["metadata"] == {"scalerAddress": address, "pool": "rare", "role": "decode"}
    assert {"name": port["targetPort"], "containerPort": config.broker.scaler_port} in container["ports"]
    waits = {name: (pool.when_down, pool.timeouts.queue) for name, pool in config.pools.items()}
    assert waits == {"chat": ("wait", 900), "rare": ("wait", 3600), "busy": ("refuse", 300)}


def test_the_brokers_may_only_discover_in_another_namespace(everything):
    role = everything["Role", "prod-capq-broker-models"]

    assert role["metadata"]["namespace"] == "far"
    assert [rule["resources"] for rule in role["rules"]] == [["endpointslices"]]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"engines": {}}, "--set engines.service=vllm"),
        ({"engines": {"service": "vllm", "selector": {"app": "vllm"}}}, "not both"),
        ({"replicas": 2}, "replicas"),
        ({"frontend": {"replicaCount": "many"}}, "replicaCount"),
        ({"broker": {"replicaCount": 2}}, "cannot share SQLite"),
        ({"store": {"kind": "postgres"}}, "go together"),
        ({"store": {"postgres": {"existingSecret": "db"}}}, "go together"),
        ({"config": {"frontend": {"drain_timeout": "1h"}}}, "sets config.frontend.drain_timeout itself"),
        ({"service": {"type": "LoadBalancer"}}, "Add config.tenants"),
        ({"httpRoute": EVERYTHING["httpRoute"]}, "Add config.tenants"),
        ({"ingress": EVERYTHING["ingress"]}, "Add config.tenants"),
        ({"httpRoute": {"enabled": True}, "allowAnonymous": True}, "parentRefs"),
        ({"keda": {"scaledObjects": {"vllm": {"pool": "chat", "maxReplicaCount": 1}}}}, "one of: default"),
    ],
)
def test_values_that_would_go_wrong_are_refused(values, cause):
    with pytest.raises(HelmError, match=cause):
        rendered(ONE_VALUE | values)


def test_the_values_in_the_docs_render_and_load(tmp_path):
    text = "".join(page.read_text() for page in (DEPLOY.parent / "docs").glob("*.md"))
    shown = re.findall(r"```yaml\n# values.yaml\n(.*?)```", text, re.DOTALL)
    assert shown
    for block in shown:
        assert settings_in(rendered(yaml.safe_load(block)), "capq-broker", tmp_path).pools


@pytest.mark.parametrize(("batches", "serve"), [({}, "never"), ({"store": "s3://bucket/capq"}, None)])
def test_batches_are_served_only_from_a_store_that_outlives_the_pods(batches, serve):
    objects = rendered(ONE_VALUE | {"config": {"frontend": {"batches": batches}}}, release="prod")

    settings = yaml.safe_load(objects["ConfigMap", "prod-capq-frontend"]["data"]["frontend.yaml"])
    assert settings["frontend"]["batches"].get("serve") == serve
