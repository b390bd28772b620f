"""Elections through a Lease, with no more rights than docs/standby.md asks for."""

import asyncio
import contextlib

import grpc
import pytest

from capq.broker.changes.storage import StoreError
from capq.broker.election.kubernetes import KubernetesStore
from capq.config.election import election_target
from testbed.election import capacities, until_one_leads
from testbed.store_contract import LONG_LEASE_S, Contract, closing_all
from testbed.waiting import PATIENCE_S, eventually

pytestmark = pytest.mark.anyio

RULES = [
    {"apiGroups": [group], "resources": [kind], "resourceNames": [name], "verbs": ["get", "update"]}
    for group, kind, name in (("coordination.k8s.io", "leases", "capq"), ("", "secrets", "capq-changes"))
]


@pytest.fixture
async def open_store(cluster, namespace, monkeypatch):
    """As the administrator, so the store creates both objects."""
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig()))

    def make(identity, lease_s=LONG_LEASE_S):
        return KubernetesStore(
            election_target(f"kubernetes://{namespace}/capq"), identity, lease_s, PATIENCE_S
        )

    async with closing_all(make) as open_store:
        yield open_store


class TestKubernetes(Contract):
    pass


async def test_a_missing_right_is_named(open_store, cluster, namespace, monkeypatch):
    cluster.account(namespace, "broker", RULES)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig(namespace, "broker")))

    with pytest.raises(StoreError, match='cannot create resource "leases"'):
        await open_store("one").claim()


async def test_the_standby_takes_over_with_the_changes_when_the_leader_is_killed(lab, cluster, namespace):
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    cluster.create(leases, {"metadata": {"name": "capq"}})
    cluster.create(f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": "capq-changes"}})
    cluster.account(namespace, "broker", RULES)
    options = {"env": {"KUBECONFIG": str(cluster.kubeconfig(namespace, "broker"))}}
    arguments = "--elect", f"kubernetes://{namespace}/capq"
    brokers = await asyncio.gather(*(lab.broker(*arguments, **options) for _ in range(2)))
    replica = await lab.replica()

    async def changed_at():
        """On a busy machine the store may be too slow for one try."""
        leader = await until_one_leads(brokers)
        with contextlib.suppress(grpc.RpcError):
            await leader.call("SetReplica", url=replica.url, capacity=7)
            return leader

    leader = await eventually(changed_at)
    (standby,) = set(brokers) - {leader}
    leader.process.kill()

    await until_one_leads([standby])
    assert await capacities(standby) == {replica.url: 7}
    holder = cluster.api.get(f"{leases}/capq").json()["spec"]["holderIdentity"]
    assert holder.startswith(f"{standby.address}/")
