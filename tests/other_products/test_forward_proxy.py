"""Replicas behind a real HTTP forward proxy."""

import contextlib
import ssl

import aiohttp
import grpc
import pytest
import trustme

from testbed.prompts import chat
from testbed.waiting import PATIENCE_S
from tests.other_products.grpc_application import OPTIONS, Application
from tests.other_products.tinyproxy import LOGIN, Tinyproxy
from tests.other_products.websocket_application import websocket_application

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def proxy_port(shared_lab):
    return shared_lab.port()


@pytest.fixture(scope="module")
def environment(shared_lab, authority, proxy_port):
    authority.cert_pem.write_to_path(trusted := shared_lab.directory / "authority.pem")
    proxy = f"http://{LOGIN}@{proxy_port.address}"
    return {"SSL_CERT_FILE": str(trusted), "http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost"}


@pytest.fixture
async def proxy_to(tmp_path, proxy_port):
    """Starts the proxy that the variables name, for these servers alone."""
    with contextlib.ExitStack() as running:

        async def proxy_to(*servers):
            proxy = Tinyproxy(tmp_path, proxy_port, [server.port for server in servers])
            running.callback(proxy.kill)
            await proxy.until_listening()
            return proxy

        yield proxy_to


@pytest.fixture
async def https_replica(stack, authority):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    return await stack.lab.replica(tls=tls)


def routes_taken(replica):
    """Whether each request and probe came by the proxy."""
    return {"tinyproxy" in call.headers.get("via", "") for call in replica.arrivals + replica.probes}


async def test_requests_and_probes_go_through_a_replicas_own_proxy(client, add_pool, proxy_to, replica):
    await add_pool(replicas=[{"url": replica, "proxy": await proxy_to(replica), "api_key": "token"}])

    answers = [await client.post(chat(stream=True), path="/v1/chat/completions?a=%20") for _ in range(5)]

    assert [answer.is_whole_chat_stream for answer in answers] == [True] * 5
    assert routes_taken(replica) == {True}
    assert [(call.target, call.headers["authorization"]) for call in replica.arrivals] == [
        ("/v1/chat/completions?a=%20", "Bearer token")
    ] * 5


async def test_events_come_one_by_one_and_leaving_reaches_the_replica(stack, add_pool, proxy_to, replica):
    await add_pool(replicas=[replica], proxy=await proxy_to(replica))
    replica.hold()

    answer, call = await stack.open_stream(stack.client())
    await answer.until_body_has(call.stream())
    answer.leave()

    await call.until_abandoned()


async def test_the_advertised_address_does_not_count_through_a_tunnel(stack, add_pool, proxy_to, replica):
    entry = {"url": replica, "advertised_address": stack.lab.port().address, "proxy": await proxy_to(replica)}
    await add_pool(replicas=[entry])

    assert (await stack.client().post()).status == 200


async def test_the_variables_count_only_when_asked_for_and_no_proxy_is_honoured(stack, add_pool, proxy_to):
    proxied, unasked = await stack.lab.replicas(2)
    exempt = await stack.lab.replica(host="localhost")
    await proxy_to(proxied, unasked)
    entries = [{"url": proxied, "proxy": "environment"}, {"url": exempt, "proxy": "environment"}, unasked]
    await add_pool(replicas=entries, named_replicas=True)

    for each in (proxied, exempt, unasked):
        assert (await stack.client().post(headers={"x-capq-replica": each.url})).status == 200

    assert [routes_taken(each) for each in (proxied, exempt, unasked)] == [{True}, {False}, {False}]


async def test_tls_goes_through_connect(client, add_pool, proxy_to, https_replica):
    proxy = await proxy_to(https_replica)
    await add_pool(replicas=[https_replica], proxy="environment", health={"interval": "1h"})

    assert (await client.post(chat(stream=True))).is_whole_chat_stream
    assert proxy.has_seen(f"CONNECT 127.0.0.1:{https_replica.port}")
    assert "proxy-authorization" not in https_replica.arrivals[0].headers

    proxy.kill()
    assert (await client.post()).status in (502, 503)


async def test_a_websocket_goes_through_connect(stack, add_pool, proxy_to):
    async with websocket_application() as application, aiohttp.ClientSession() as http:
        proxy = await proxy_to(application)
        await add_pool(replicas=[application], proxy=proxy)

        async with http.ws_connect(f"{stack.frontend.url}/talk") as socket:
            await socket.send_str("hello")
            assert [await socket.receive_str(timeout=PATIENCE_S) for _ in range(2)] == ["welcome", "hello"]

    assert proxy.has_seen(f"CONNECT 127.0.0.1:{application.port}")


async def test_grpc_and_its_probes_go_through_connect(stack, add_pool, proxy_to):
    with (
        contextlib.closing(Application()) as application,
        grpc.insecure_channel(stack.frontend.url.removeprefix("http://"), OPTIONS) as channel,
    ):
        proxy, echo = await proxy_to(application), channel.unary_unary("/test.App/Echo")
        await add_pool(protocol="grpc", replicas=[application], proxy=proxy)

        assert echo(b"ping", timeout=PATIENCE_S) == b"ping"
        proxy.kill()
        assert echo.future(b"ping", timeout=PATIENCE_S).code() is grpc.StatusCode.UNAVAILABLE
        await stack.broker.until_state(application, "DOWN")


async def test_a_request_moves_on_when_the_proxy_cannot_connect(stack, add_pool, proxy_to, https_replica):
    direct, proxy = await stack.lab.replica(), await proxy_to(https_replica)
    await add_pool(replicas=[{"url": https_replica, "proxy": proxy}, direct], health={"interval": "1h"})
    await https_replica.stop()

    answers = [await stack.client().post() for _ in range(4)]

    assert {(answer.status, answer.replica) for answer in answers} == {(200, direct.url)}


async def test_a_proxy_that_wants_a_login_does_not_pass_for_the_replica(stack, add_pool, proxy_to, replica):
    proxy = await proxy_to(replica)

    await add_pool(proxy=proxy.url.replace(f"{LOGIN}@", ""))
    await stack.broker.call("SetReplica", url=replica.url)

    await stack.broker.until_state(replica, "DOWN")
    assert "proxy" in (await stack.broker.replica(replica)).detail


async def test_the_proxys_password_is_never_shown(stack, add_pool, proxy_to, replica):
    proxy = await proxy_to(replica)
    await add_pool(replicas=[replica], proxy=proxy, health={"interval": "1h"})
    proxy.kill()

    answer = await stack.client().post()
    await stack.broker.until_state(replica, "DOWN")

    assert answer.status == 502
    shown = answer.text + str(await stack.broker.status()) + stack.frontend.process.log
    assert LOGIN.partition(":")[2] not in shown
