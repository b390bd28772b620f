"""EndpointSlices at a real API server. Nothing calls the addresses: they are reserved for documentation."""

from contextlib import aclosing

import pytest

from capq.broker.discovery import endpoint_slices
from capq.broker.discovery.source import DiscoveryError
from capq.config.discovery import KubernetesService
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

RULES = [{"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]}]
HTTP, METRICS = {"name": "http", "port": 8000}, {"name": "metrics", "port": 9000}


def pod(number, *, six=False, **conditions):
    return {
        "addresses": [f"2001:db8::{number}" if six else f"192.0.2.{number}"],
        "conditions": conditions,
        "targetRef": {"kind": "Pod", "name": f"vllm-{number}"},
        "zone": f"zone-{number}",
    }


def url(number):
    return f"http://192.0.2.{number}:8000"


class Slices:
    def __init__(self, cluster, namespace):
        self._api = cluster.api
        self._path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"

    def put(self, name, *pods, ports=(HTTP,), family="IPv4", service="vllm"):
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": service}}
        document = {"metadata": metadata, "addressType": family, "endpoints": pods, "ports": ports}
        if self._api.put(f"{self._path}/{name}", json=document).status_code == 404:
            self._api.post(self._path, json=document).raise_for_status()

    def delete(self, name):
        self._api.delete(f"{self._path}/{name}").raise_for_status()


@pytest.fixture
def slices(cluster, namespace, monkeypatch):
    cluster.account(namespace, "capq", RULES)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig(namespace, "capq")))
    return Slices(cluster, namespace)


def following(namespace, **settings):
    service = KubernetesService(service="vllm", namespace=namespace, **settings)
    return aclosing(endpoint_slices.follow_service(service))


async def test_ready_pods_are_replicas_and_ending_ones_only_as_a_last_resort(slices, namespace):
    ending = pod(3, ready=False, serving=True, terminating=True)
    slices.put("a", pod(1, ready=True), pod(2, ready=False), ending)
    slices.put("unrelated", pod(9), service="other")
    async with following(namespace) as answers:
        (replica,) = (await anext(answers)).values()
        assert (replica.url, replica.name, replica.zone) == (url(1), "vllm-1", "zone-1")

        slices.put("b", pod(4))
        assert set(await anext(answers)) == {url(1), url(4)}
        slices.delete("b")
        assert set(await anext(answers)) == {url(1)}
        slices.put("a", pod(1, ready=False, serving=False, terminating=True), ending)
        assert set(await anext(answers)) == {url(3)}
        slices.put("a", ports=None)
        assert await anext(answers) == {}


async def test_a_dual_stack_pod_counts_once_and_ports_go_by_name_or_number(slices, namespace):
    slices.put("a-six", pod(1, six=True), pod(2, six=True), family="IPv6", ports=[METRICS, HTTP])
    slices.put("b-four", pod(1), ports=[METRICS, HTTP])

    for port in ("http", 8000):
        async with following(namespace, port=port) as answers:
            assert set(await anext(answers)) == {url(1), "http://[2001:db8::2]:8000"}
    for port in (None, 80):
        with pytest.raises(DiscoveryError, match=r"one of http \(8000\), metrics \(9000\)"):
            async with following(namespace, port=port) as answers:
                await anext(answers)


async def test_a_watch_that_has_expired_is_replaced_by_a_new_list(cluster, slices, namespace):
    slices.put("a", pod(1))
    async with following(namespace) as answers:
        assert set(await anext(answers)) == {url(1)}
        slices.delete("a")  # it asks for nothing until we do, so it misses these
        slices.put("b", pod(2))
        cluster.compact()

        assert set(await anext(answers)) == {url(2)}
        slices.put("b", pod(2), pod(3))
        assert set(await anext(answers)) == {url(2), url(3)}


async def test_a_watch_that_the_server_ends_goes_on_from_its_last_version(slices, namespace, monkeypatch):
    monkeypatch.setattr(endpoint_slices, "WATCH_S", (1, 1))
    asked, ask = [], endpoint_slices._SliceWatch._ask

    async def counted(self, limit_s, **options):
        asked.append(options.get("watch", False))
        if len(asked) == 3:
            slices.put("a", pod(2))
        return await ask(self, limit_s, **options)

    monkeypatch.setattr(endpoint_slices._SliceWatch, "_ask", counted)
    async with following(namespace) as answers:
        assert await anext(answers) == {}
        assert set(await anext(answers)) == {url(2)}
    assert asked.count(False) == 1


async def test_missing_rights_and_missing_credentials_are_named(slices, monkeypatch, tmp_path):
    with pytest.raises(DiscoveryError, match=r"needs `list` and `watch` on endpointslices.* default"):
        async with following("default") as answers:
            await anext(answers)

    (tmp_path / "kubeconfig").write_text('token: "secret')
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    with pytest.raises(DiscoveryError, match=r"cannot use the kubeconfig \S+: it is malformed$"):
        async with following("default") as answers:
            await anext(answers)


async def test_a_broker_keeps_its_replicas_while_the_api_is_away(lab, cluster, slices, namespace):
    relay = await lab.relay(cluster.address)
    slices.put("a", pod(1), pod(2))
    discovery = {"kubernetes": {"service": "vllm", "namespace": namespace}, "interval": "50ms"}
    lab.configure(pools={"chat": {"protocol": "none", "discovery": discovery}})
    kubeconfig = cluster.kubeconfig(namespace, "capq", address=relay.address)
    broker = await lab.broker("--config", lab.config_file, env={"KUBECONFIG": str(kubeconfig)})

    async def seen():
        pool = await broker.pool()
        return {each.url: each.zone for each in pool.replicas}, "cannot be reached" in pool.discovery_trouble

    await eventually(seen, equals=({url(1): "zone-1", url(2): "zone-2"}, False))
    relay.drop(and_refuse=True)
    await eventually(seen, equals=({url(1): "zone-1", url(2): "zone-2"}, True))
    slices.put("a", pod(2), pod(3))
    relay.resume()
    await eventually(seen, equals=({url(2): "zone-2", url(3): "zone-3"}, False))
