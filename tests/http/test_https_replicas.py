"""Replicas behind TLS."""

import ssl

import pytest
import trustme

from testbed.client import statuses
from testbed.prompts import chat
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def trusting(authority, tmp_path_factory):
    """The environment of a process that trusts the authority."""
    path = tmp_path_factory.mktemp("tls") / "authority.pem"
    authority.cert_pem.write_to_path(path)
    return {"SSL_CERT_FILE": str(path)}


@pytest.fixture(scope="module")
def names_asked_for():
    return set()


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link, authority, trusting, names_asked_for):
    tls = certified(authority, "localhost")
    tls.sni_callback = lambda _socket, name, _context: names_asked_for.add(name)
    replica = await lab_for_link.replica(tls=tls, host="localhost")
    return await lab_for_link.stack([replica], capacity=2, link=link, env=trusting)


def certified(authority, name):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    return context


async def test_the_tls_name_and_the_host_come_from_the_replicas_url(stack, client, names_asked_for):
    answer = await client.post(chat(stream=True), headers={"host": "llm.example.com"})

    assert answer.is_whole_chat_stream
    assert names_asked_for == {"localhost"}
    assert stack.replica.arrivals[0].headers["host"] == f"localhost:{stack.replica.port}"


async def test_one_handshake_serves_many_requests(stack, client):
    for _ in range(5):
        await client.post()

    assert len({call.connection_number for call in stack.replica.arrivals}) == 1


async def test_a_client_that_leaves_closes_the_tls_connection(stack, client):
    stack.replica.hold()
    answer, call = await stack.open_stream(client)

    answer.leave()

    await call.until_abandoned()
    await stack.broker.until(in_flight=0)


async def test_a_cut_stream_does_not_look_finished(stack, client):
    stack.replica.hold()
    answer, call = await stack.open_stream(client)

    call.die(rst=True)

    assert (await answer.until_over()).cut


async def test_a_replica_with_a_bad_certificate_is_down_and_status_says_why(lab, authority, trusting):
    misnamed = await lab.replica(tls=certified(authority, "elsewhere.test"))
    untrusted = await lab.replica(tls=certified(trustme.CA(), "127.0.0.1"))
    broker, frontend = await lab.serve(misnamed.url, untrusted.url, env=trusting)

    for replica in (misnamed, untrusted):
        await broker.until_state(replica, "DOWN")
        assert "certificate" in (await broker.replica(replica)).detail.lower()
    assert (await lab.client(frontend.url).post()).status == 503


async def test_a_frontend_checks_the_certificate_for_itself(lab, authority, trusting):
    replica = await lab.replica(tls=certified(authority, "127.0.0.1"))
    broker = await lab.broker(replica.url, env=trusting)
    distrustful = await lab.frontend(broker.address)

    answer = await lab.client(distrustful.url).post()

    assert answer.status == 502
    assert replica.arrivals == []


class TestAHandshakeThatHangs:
    """A relay that goes silent holds capq in the middle of connecting."""

    @pytest.fixture
    async def start(self, lab, authority, trusting):
        async def start(connect_timeout):
            replica = await lab.replica(tls=certified(authority, "127.0.0.1"))
            relay = await lab.relay(f"127.0.0.1:{replica.port}")
            replica.url = f"https://{relay.address}"
            settings = {"defaults.timeouts.connect": connect_timeout}
            stack = await lab.stack([replica], capacity=2, settings=settings, env=trusting)
            relay.go_silent()
            return stack, relay

        return start

    async def test_leaving_while_capq_connects_frees_the_slot(self, start):
        stack, relay = await start(connect_timeout="10m")

        for protocol, how in [("h1", "fin"), ("h1", "rst"), ("h2", "h2-reset")] * 5:
            handshakes = relay.connections_made
            answer = await stack.client(protocol).send()
            await stack.broker.until(in_flight=1)
            await eventually(lambda handshakes=handshakes: relay.connections_made > handshakes)
            answer.leave(how)
            await stack.broker.until(in_flight=0)
        relay.resume()

        assert await statuses(await stack.client().send_many(2)) == [200, 200]
        assert len(stack.replica.arrivals) == 2

    async def test_the_connect_timer_ends_it(self, start):
        stack, _ = await start(connect_timeout="300ms")

        answer = await stack.client().post()

        assert answer.status == 504
        assert "connect" in answer.error
