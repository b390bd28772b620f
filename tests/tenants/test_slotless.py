"""Requests that take no slot are bounded too, so that one tenant cannot keep the others out."""

import psutil
import pytest

from testbed.prompts import CHAT
from testbed.tenants import signed, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

FLOOD = 900


@pytest.mark.parametrize(
    ("path", "limits", "most"),
    [("/tokenize", {"max_concurrent": 2}, 16), ("/tokenize", {}, 80), (CHAT, {}, 80)],
    ids=["limited", "unlimited", "to a fallback"],
)
async def test_a_flood_on_one_connection_leaves_room_for_others(lab, path, limits, most):
    server, probed = await lab.replica(), await lab.replica()
    pool = {"replicas": [], "fallback": server.url} if path == CHAT else {"replicas": [server]}
    pools = {"main": pool, "aside": {"replicas": [probed], "route_prefix": "/aside"}}
    tenants, settings = with_keys(flood=limits, other={}), {"defaults.health.interval": 0.1}
    lab.configure(pools=pools, tenants=tenants)
    up = [probed] if path == CHAT else lab.fleet
    stack = await lab.stack_before(up, "--config", lab.config_file, settings=settings)
    process = psutil.Process(stack.frontend.process.pid)
    process.rlimit(psutil.RLIMIT_NOFILE, (512, process.rlimit(psutil.RLIMIT_NOFILE)[1]))
    await probed.until_probed(10)  # The worker has seen the new limit by then.
    client = lab.client(stack.frontend.url, "h2")
    connection = await client.connect()
    server.hold()

    flood = await client.send_many(FLOOD, path=path, headers=signed("flood"), over=connection)

    await eventually(lambda: sum(each.status == 429 for each in flood), equals=FLOOD - most)
    others = [await stack.client().send(path=each, headers=signed("other")) for each in (path, CHAT)]
    await server.until_open(most + 2)
    server.release()
    assert all([(await each).status in (200, 404) for each in others])
    assert all([(await each).status for each in flood])
    assert (await client.post(path=path, headers=signed("flood"))).status != 429
