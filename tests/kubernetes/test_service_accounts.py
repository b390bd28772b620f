"""A service account's token as a key, checked with the keys of a real API server."""

import pytest

from testbed.tenants import bearer, start
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def test_a_pod_is_the_tenant_that_its_namespace_names(lab, cluster, namespace):
    def token_for_capq(namespace):
        cluster.account(namespace, "app", [])
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/app/token"
        return cluster.create(path, {"spec": {"audiences": ["capq"]}})["status"]["token"]

    async def outcome(token):
        answer = await stack.client().post(headers=bearer(token))
        return answer.status == 200 or answer.error

    cluster.account(namespace, "capq", [])
    (token_file := lab.directory / "token").write_text(cluster.token(namespace, "capq"))
    issuer = {
        "issuer": f"https://{cluster.address}",
        "audience": "capq",
        "tenant_claim": "kubernetes.io/namespace",
        "jwks": f"https://{cluster.address}/openid/v1/jwks",
        "ca": str(cluster.ca_file),
        "token_file": str(token_file),
    }
    pools = {"main": {"replicas": [await lab.replica()]}}
    stack = await start(lab, pools=pools, tenants={namespace: {}}, issuers=[issuer])

    token = token_for_capq(namespace)
    await eventually(lambda: outcome(token), equals=True)
    assert "no known tenant" in await outcome(token_for_capq(cluster.namespace()))
    assert "another audience" in await outcome(cluster.token(namespace, "app"))
