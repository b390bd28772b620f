"""`capq ray follow` against a real broker, without a cluster."""

import asyncio
import subprocess
import sys

import click
import pytest

from capq.cli.ray_commands import Follower
from capq.cli.remote import Remote
from tests.ray import require_ray

require_ray()

from ray.serve.schema import Target, TargetGroup  # noqa: E402

from capq.ray.applications import as_pools  # noqa: E402

pytestmark = pytest.mark.anyio


def targets(ports):
    return [Target(ip="127.0.0.1", port=port, instance_id="", name=f"replica-{port}") for port in ports]


def group(name, *ports, **fields):
    return TargetGroup(
        app_name=name, route_prefix=f"/{name}", protocol="HTTP", targets=targets(ports), **fields
    )


class CountingRemote(Remote):
    changes = 0

    def call(self, method, **fields):
        self.changes += method != "GetStatus"
        return super().call(method, **fields)


def test_rays_proxy_is_a_fallback_and_never_a_pool_or_a_replica():
    proxies = [group("", 8000)]
    assert as_pools(proxies, proxies, {}) == {}
    pool = as_pools([group("asleep", 8000)], proxies, {})["asleep"]
    assert (pool["replicas"], pool["fallback"]) == ([], "http://127.0.0.1:8000")


def test_an_ingress_request_router_picks_among_named_replicas():
    pool = as_pools([group("llm", 1, ingress_request_router_targets=targets([2]))], [], {})["llm"]
    assert pool["outside_router"] == {"url": "http://127.0.0.1:2"}
    assert pool["replicas"] == [{"url": "http://127.0.0.1:1", "name": "replica-1"}]


def test_a_router_application_is_left_to_rays_proxy():
    pool = as_pools([group("router", 1, is_router_application=True)], [group("", 8000)], {})["router"]
    assert (pool["replicas"], pool["fallback"]) == ([], "http://127.0.0.1:8000")


async def test_it_changes_only_its_own_pools_and_only_when_they_differ(lab):
    ports = [lab.port().number for _ in range(20)]
    broker = await lab.broker(lab.port().address)
    remote = CountingRemote(broker.address)
    follower = Follower(remote, capacity=None)

    async def pools():
        return {
            pool.name: [each.capacity for each in pool.replicas] for pool in (await broker.status()).pools
        }

    burst = as_pools([group("a", *ports[1:]), group("b", ports[0])], [], {"a": 2, "b": 3})
    await asyncio.to_thread(follower.apply, burst)
    await asyncio.to_thread(follower.apply, burst)
    assert remote.changes == 2
    assert await pools() == {"default": [64], "a": [2] * 19, "b": [3]}

    # A new follower finds what was deleted meanwhile, and a pool that the broker refuses stops no other.
    later = as_pools([group("x" * 300), group("a", ports[1])], [], {"a": 2})
    with pytest.raises(click.ClickException, match="at most 256"):
        await asyncio.to_thread(Follower(remote, capacity=7).apply, later)
    assert await pools() == {"default": [64], "a": [7]}


def test_ray_is_imported_only_to_run_and_its_absence_is_explained():
    def without_ray(*arguments):
        program = "import sys; sys.modules['ray'] = None; from capq.cli import main; main()"
        return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)

    assert "RAY_SERVE_ENABLE_DIRECT_INGRESS" in without_ray("ray", "follow", "--help").stdout
    assert "pip install '.[ray]'" in without_ray("ray", "follow").stderr
