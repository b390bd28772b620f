"""A body that is being sent again is not given up to make room for another."""

import pytest

from testbed.certificates import Authority
from testbed.prompts import chat
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

BODY = chat() | {"user": "x" * 2000}
SETTINGS = {
    "frontend.limits.waiting_bodies_size": 3000,
    "defaults.health.interval": "1h",
    "defaults.health.eject_after": 1_000_000,
}


async def crowd_a_second_try(client, relay):
    """Resets a request's pooled connection, and sends another body while the new one shakes hands."""
    await client.post()
    relay.requests.hold()
    read, made = relay.requests.bytes_read, relay.connections_made
    answer = await client.send(BODY)
    await eventually(lambda: relay.requests.bytes_read > read)
    relay.drop()
    await eventually(lambda: relay.connections_made > made or answer.finished)
    crowding = await client.send(BODY | {"user": "y" * 2000})
    await client.get("/-/healthz")  # By its answer, the frontend has read that body.
    relay.resume()
    return await answer, await crowding


async def test_a_request_that_is_sent_again_keeps_its_body_while_the_memory_for_bodies_fills(lab):
    authority = Authority(lab.directory)
    replica = await lab.replica(tls=authority.server_context(mutual=False))
    relay = await lab.relay(replica.url.removeprefix("https://"))
    url, env = f"https://{relay.address}", {"SSL_CERT_FILE": authority.file}
    _, frontend = await lab.serve(url, settings=SETTINGS, env=env)
    client = lab.client(frontend.url)
    await client.until_body_has("/health", f"{url} UP")

    for _ in range(30):
        answer, crowding = await crowd_a_second_try(client, relay)
        if answer.status != 502:  # A busy machine makes the reset a late one, and so a death.
            break

    assert [call.json for call in replica.arrivals if call.json in (None, BODY)] == [BODY]
    assert (answer.status, crowding.status) == (200, 503)
