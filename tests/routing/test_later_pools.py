"""A request that has gone on to a second pool for its model."""

import pytest

from testbed.prompts import RESPONSES
from testbed.replica import MODEL, replying
from testbed.tenants import start

pytestmark = pytest.mark.anyio


async def test_a_name_that_the_second_pool_lacks_gets_an_error(lab):
    first, second = await lab.replicas(2)
    stack = await start(
        lab, pools={"a": {"replicas": [first]}, "b": {"replicas": [second], "named_replicas": True}}
    )
    first.script = lambda call: call.die()

    answer = await stack.client().post(headers={"x-capq-replica": first.url})

    assert (answer.status, answer.json["error"]["code"]) == (404, "unknown_replica")


async def test_a_response_that_the_second_pool_has_stored_can_be_continued(lab):
    first, second = await lab.replicas(2)
    stack = await start(lab, pools={"a": {"replicas": [first]}, "b": {"replicas": [second]}})
    first.script, second.script = replying(503), replying(200, {"id": "resp_1", "status": "completed"})
    body = {"model": MODEL, "input": "Hi"}
    assert (await stack.client().post(body, path=RESPONSES)).replica == second.url

    answer = await stack.client().post(body | {"previous_response_id": "resp_1"}, path=RESPONSES)

    assert (answer.status, answer.replica) == (200, second.url)
