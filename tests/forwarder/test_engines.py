"""The forwarder in front of a service that calls itself an engine."""

import pytest

from testbed.posing import posing_as
from testbed.replica import replying
from testbed.waiting import eventually
from tests.forwarder.support import events_of, predict, start_forwarder, streaming

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_the_routes_that_the_file_names_are_served(lab, engine):
    routes = {"sync.predict_route": "/run", "stream.predict_route": "/run-slowly"}
    stack = await start_forwarder(lab, routes, service=await posing_as(lab, engine))
    client, service = stack.client(), stack.replica

    async def engine_seen():
        return {each.engine for each in (await stack.broker.replicas()).values()}

    await eventually(engine_seen, equals={engine})

    service.script = replying(200, {"a": 1})
    assert (await predict(client)).status == 200
    service.script = streaming(b"data: 1\n\n")
    assert events_of(await client.post({"args": {}}, path="/stream")) == [{"result": 1}]
    assert [call.path for call in service.arrivals] == ["/run", "/run-slowly"]
