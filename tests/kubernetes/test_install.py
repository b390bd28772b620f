"""The Helm chart on a real API server. There is no kubelet, so the tests start each pod's command."""

import asyncio
import base64
import contextlib
import re
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from scripts import release
from testbed.outside.deployment import CONFIG_FOLDER, longest_drain_s, settings_of, with_config_in
from testbed.outside.helm import helm
from testbed.outside.programs import skip_or_fail
from testbed.waiting import PATIENCE_S, eventually

pytestmark = pytest.mark.anyio

TOKEN = "the-token"
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
GROUPS = {"deployments": "apis/apps/v1", "poddisruptionbudgets": "apis/policy/v1"}
ROLES = ("broker", "frontend")
ZONE = "topology.kubernetes.io/zone"
ONE_VALUE = {"engines": {"service": "vllm"}}
ELECTED = {"engines": {"service": "vllm", "pool": "chat"}, "store": {"kind": "none"}}


class Install:
    """A new namespace with the Secret that docs/deployment.md asks for."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = cluster.namespace(RESTRICTED)
        tokens = {"token": TOKEN, "read-token": "the-read-token"}
        cluster.create(self.path("secrets"), {"metadata": {"name": "capq-tokens"}, "stringData": tokens})
        cluster.create(self.path("serviceaccounts"), {"metadata": {"name": "default"}})  # a controller's job

    def upgrade(self, values, *flags):
        kubeconfig = self.cluster.kubeconfig(self.namespace)
        helm("upgrade", "--install", *flags, "capq", values=values, kubeconfig=kubeconfig)
        return self

    def path(self, kind):
        return f"/{GROUPS.get(kind, 'api/v1')}/namespaces/{self.namespace}/{kind}"

    def get(self, kind, name):
        return self.cluster.api.get(f"{self.path(kind)}/{name}").raise_for_status().json()

    def pod(self, role):
        """Makes one from the Deployment's template. Pod Security judges it then."""
        template = self.get("deployments", f"capq-{role}")["spec"]["template"]
        template["metadata"]["generateName"] = role
        return self.cluster.create(self.path("pods"), template)

    def command(self, pod, folder):
        """The arguments and variables that a kubelet would give it, with its configuration in `folder`."""
        (container,) = pod["spec"]["containers"]
        variables = {each["name"]: self._value(pod, each["valueFrom"]) for each in container["env"]}
        mounted = [each["name"] for each in container["volumeMounts"] if each["mountPath"] == CONFIG_FOLDER]
        for volume in (each for each in pod["spec"]["volumes"] if each["name"] in mounted):
            for name, text in self.get("configmaps", volume["configMap"]["name"])["data"].items():
                (folder / name).write_text(text)
        arguments = [re.sub("=/(tmp|var/lib)/", f"={folder}/", each) for each in container["args"]]
        return with_config_in(folder, arguments), variables

    def _value(self, pod, source):
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(self.get("secrets", secret["name"])["data"][secret["key"]]).decode()
        field, label = re.fullmatch(
            r"metadata\.(\w+)(?:\['(.*)'\])?", source["fieldRef"]["fieldPath"]
        ).groups()
        return pod["metadata"][field].get(label, "") if label else pod["metadata"][field]


@pytest.fixture(scope="module")
def install(cluster):
    return Install(cluster).upgrade(ELECTED)


def container_of(pod):
    return pod["spec"]["containers"][0]


def probes_of(pod, kind):
    return [container_of(pod)[f"{name}Probe"][kind] for name in ("startup", "readiness", "liveness")]


def ports_of(pod):
    return {port["name"]: port["containerPort"] for port in container_of(pod)["ports"]}


def health_of(address, service):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE_S).status


@pytest.mark.parametrize(("role", "service"), [("broker", "capq-broker"), ("frontend", "capq")])
def test_restricted_pods_are_accepted_and_selected(install, role, service):
    pod = install.pod(role)
    labels, spec = pod["metadata"]["labels"].items(), install.get("services", service)["spec"]
    budget = install.get("poddisruptionbudgets", f"capq-{role}")["spec"]

    assert spec["selector"].items() == budget["selector"]["matchLabels"].items() == labels
    assert {port["targetPort"]: port["port"] for port in spec["ports"]} == ports_of(pod)
    assert pod["spec"]["enableServiceLinks"] is False


def test_that_namespace_refuses_a_pod_that_is_not_restricted(install):
    template = install.get("deployments", "capq-broker")["spec"]["template"]
    del template["spec"]["securityContext"]

    answer = install.cluster.api.post(install.path("pods"), json=template | {"metadata": {"name": "lax"}})

    assert "violates PodSecurity" in answer.text


def test_the_pods_settings_fit_their_manifests(install, tmp_path):
    broker_pod, frontend_pod = install.pod("broker"), install.pod("frontend")
    frontend_pod["metadata"]["labels"][ZONE] = "east"

    broker, frontend = (settings_of(*install.command(pod, tmp_path)) for pod in (broker_pod, frontend_pod))

    assert ports_of(broker_pod) == {"grpc": broker.broker.port, "admin": broker.broker.admin_port}
    assert {probe["port"] for probe in probes_of(broker_pod, "grpc")} == {broker.broker.port}
    assert ports_of(frontend_pod) == {"http": frontend.frontend.port}
    assert broker.broker.host == broker.broker.admin_host == frontend.frontend.host == "0.0.0.0"
    assert frontend.frontend.broker == f"capq-broker:{broker.broker.port}"
    assert frontend.frontend.zone == "east"
    assert frontend_pod["spec"]["terminationGracePeriodSeconds"] > longest_drain_s(frontend)
    assert not any("projected" in volume for volume in frontend_pod["spec"]["volumes"])  # no account's token


def test_one_value_gives_one_broker_whose_store_outlasts_the_release(cluster, tmp_path):
    install = Install(cluster).upgrade(ONE_VALUE)
    pod, deployment = install.pod("broker"), install.get("deployments", "capq-broker")["spec"]

    broker = settings_of(*install.command(pod, tmp_path)).broker

    assert (deployment["replicas"], deployment["strategy"]["type"]) == (1, "Recreate")
    assert (broker.has_store, broker.elect, broker.scaler_port) == (True, None, None)
    assert broker.run_dir == f"{tmp_path}/capq/broker"
    (mount,) = (each for each in container_of(pod)["volumeMounts"] if each["mountPath"] == "/var/lib/capq")
    (volume,) = (each for each in pod["spec"]["volumes"] if each["name"] == mount["name"])
    claim = install.get("persistentvolumeclaims", volume["persistentVolumeClaim"]["claimName"])
    assert claim["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


def test_postgres_gives_elected_brokers_its_url_from_a_secret(cluster, tmp_path):
    install, url = Install(cluster).upgrade(ONE_VALUE), "postgresql://capq:secret@db/capq"
    cluster.create(install.path("secrets"), {"metadata": {"name": "db"}, "stringData": {"uri": url}})

    install.upgrade(ONE_VALUE | {"store": {"kind": "postgres", "postgres": {"existingSecret": "db"}}})

    broker = settings_of(*install.command(install.pod("broker"), tmp_path)).broker
    assert (broker.store, broker.elect) == (url, f"kubernetes://{install.namespace}/capq")
    assert install.get("deployments", "capq-broker")["spec"]["replicas"] == 2


def test_the_chart_takes_over_the_manifests_of_the_last_release(cluster, tmp_path):
    """These are the flags of the changelog's upgrade step."""
    if not release.unpack(tmp_path, ["deploy/kubernetes"]):
        skip_or_fail(release.MISSING)
    install = Install(cluster)
    cluster.kubectl("apply", "-n", install.namespace, "-k", tmp_path / "deploy/kubernetes")
    changes = install.get("secrets", "capq-changes") | {"data": {"changes.json": "e30="}}
    cluster.api.put(install.path("secrets/capq-changes"), json=changes).raise_for_status()

    install.upgrade(ELECTED, "--take-ownership", "--force-conflicts")

    assert install.get("secrets", "capq-changes")["data"] == changes["data"]
    broker, frontend = (settings_of(*install.command(install.pod(each), tmp_path)) for each in ROLES)
    assert (list(broker.pools), frontend.frontend.broker) == (["chat"], "capq-broker:7771")


async def test_the_brokers_account_may_do_nothing_else(install):
    def beyond_anyones(within):
        anyones = install.cluster.rules(install.namespace, "default", within=within)
        return {
            (resource, *rule.get("resourceNames", ())): set(rule["verbs"])
            for rule in install.cluster.rules(install.namespace, "capq-broker", within=within)
            for resource in rule["resources"]
            if rule not in anyones
        }

    allowed = {
        ("leases", "capq"): {"get", "update"},
        ("secrets", "capq-changes"): {"get", "update"},
        ("endpointslices",): {"list", "watch"},
    }
    await eventually(lambda: beyond_anyones(install.namespace), equals=allowed)
    assert beyond_anyones("kube-system") == {}
    as_broker = {"authorization": f"Bearer {install.cluster.token(install.namespace, 'capq-broker')}"}
    for path in ("secrets/capq-tokens", "secrets", "pods"):
        assert install.cluster.api.get(install.path(path), headers=as_broker).status_code == 403


async def test_the_pods_elect_discover_and_keep_a_change_under_that_account(install, lab):
    cluster, namespace = install.cluster, install.namespace
    broker_pod, frontend_pod = install.pod("broker"), install.pod("frontend")
    cluster.create(
        f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices",
        {
            "metadata": {"name": "vllm-1", "labels": {"kubernetes.io/service-name": "vllm"}},
            "addressType": "IPv4",
            "ports": [{"name": "http", "port": 8000}],
            "endpoints": [{"addresses": ["192.0.2.1"], "conditions": {"ready": True}, "zone": "east"}],
        },
    )
    url = "http://192.0.2.1:8000"
    # Only these differ from a pod: all stays on loopback, and nothing calls that made-up address.
    local = {"broker.host": "127.0.0.1", "broker.admin_host": "127.0.0.1", "pools.chat.protocol": "none"}
    local["pools.chat.discovery.kubernetes.namespace"] = namespace  # a pod has it in a mounted file
    (_, *arguments), variables = install.command(broker_pod, lab.directory)
    variables["KUBECONFIG"] = str(cluster.kubeconfig(namespace, broker_pod["spec"]["serviceAccountName"]))
    (_, *frontend_arguments), frontend_variables = install.command(frontend_pod, lab.directory)
    ports = lab.port(), lab.port()
    *brokers, frontend = await asyncio.gather(
        *(lab.broker(*arguments, port=port, settings=local, env=variables) for port in ports),
        lab.frontend(
            "unused:1",
            *frontend_arguments,
            "--host=127.0.0.1",
            f"--broker={','.join(port.address for port in ports)}",
            env=frontend_variables,
        ),
    )
    for broker in brokers:
        broker.token = TOKEN

    async def leader_with_the_replica():
        for broker in brokers:
            status = await broker.status() if broker.process.running else None
            if status and not status.standby and (replicas := status.pools[0].replicas):
                return broker, replicas[0]
        return None

    _, replica = await eventually(leader_with_the_replica)
    assert (replica.url, replica.zone) == (url, "east")
    for broker in brokers:
        for probe in probes_of(broker_pod, "grpc"):
            health = await asyncio.to_thread(health_of, broker.address, probe["service"])
            assert health == health_pb2.HealthCheckResponse.SERVING
    for probe in probes_of(frontend_pod, "httpGet"):
        await lab.client(frontend.url).until_status(probe["path"], 200)

    async def resize():
        """On a busy machine, the lease may change hands meanwhile."""
        leader, _ = await eventually(leader_with_the_replica)
        with contextlib.suppress(grpc.RpcError):
            await leader.call("SetReplica", pool="chat", url=url, capacity=7)
            return leader

    leader = await eventually(resize)
    assert install.get("secrets", "capq-changes")["data"]
    await asyncio.to_thread(
        install.upgrade, ELECTED
    )  # an upgrade must not empty what the brokers have written
    leader.process.signal(signal.SIGTERM)
    assert await leader.process.exit_code() == 0

    _, replica = await eventually(leader_with_the_replica)
    assert replica.capacity == 7
