"""A request that goes on to another place names the model that its alias means there."""

import pytest

from testbed.prompts import chat
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

UNPROBED = {"health": {"interval": "1h"}}  # Only a request finds out that a replica has stopped.


def models_asked_of(replica):
    return [call.json["model"] for call in replica.arrivals]


async def test_each_pool_renames_the_model_that_the_client_has_named(lab):
    large, small = await lab.replica(models=["large"]), await lab.replica(models=["small"])
    pools = {
        "first": {"replicas": [large], "aliases": {"best": "large"}},
        "second": {"replicas": [small], "aliases": {"best": "small"}},
    }
    stack = await start(lab, pools=pools)
    large.script = lambda call: call.reply(503)

    answer = await stack.client().post(chat() | {"model": "best"})

    assert (answer.status, answer.replica) == (200, small.url)
    assert (models_asked_of(large), models_asked_of(small)) == (["large"], ["small"])


async def test_a_fallback_gets_the_model_of_its_pools_alias(lab):
    replica, fallback = await lab.replica(models=["large"]), await lab.replica(models=["large"])
    pool = {"replicas": [replica], "aliases": {"best": "large"}, "fallback": fallback, **UNPROBED}
    lab.configure(pools={"main": pool})
    stack = await lab.stack_before([replica], "--config", lab.config_file)
    await replica.stop()

    answers = [await stack.client().post(chat() | {"model": "best"}) for _ in range(3)]

    assert [(answer.status, answer.replica) for answer in answers] == [(200, fallback.url)] * 3
    assert models_asked_of(fallback) == ["large"] * 3


@pytest.mark.parametrize("has_tenants", [False, True])
async def test_a_fallback_gets_an_unlisted_name_and_no_key_but_the_clients_own(lab, has_tenants):
    *replicas, fallback = [await lab.replica(models=[name]) for name in ("large", "small", "spare")]
    pools = {"main": {"replicas": replicas, "fallback": fallback, "api_key": "key-of-the-pool"}}
    lab.configure(pools=pools, tenants=with_keys(a={}) if has_tenants else {})
    stack = await lab.stack_before(replicas, "--config", lab.config_file)

    answer = await stack.client().post(chat() | {"model": "spare"}, headers=signed("a"))

    assert (answer.status, answer.replica) == (200, fallback.url)
    (call,) = fallback.arrivals
    assert call.headers.get("authorization") == (None if has_tenants else signed("a")["authorization"])
