"""gRPC through the frontend, between a grpcio client and grpcio servers.

The calls block, which is harmless: the servers have threads of their own.
"""

import asyncio
import json
import os
import queue

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckResponse

from testbed.waiting import PATIENCE_S, eventually
from tests.other_products.grpc_application import LIST_APPLICATIONS, OPTIONS, PIECE, RAY_HEALTHZ, Application

pytestmark = pytest.mark.anyio

MAIN = {"metadata": [("application", "main")], "timeout": PATIENCE_S}


@pytest.fixture(scope="module")
def settings():
    return {"frontend.grpc_port": 0}


@pytest.fixture
def new_application():
    started = []

    def new_application(**options):
        started.append(Application(**options))
        return started[-1]

    yield new_application
    for each in started:
        each.close()


@pytest.fixture
async def application(add_pool, new_application):
    application = new_application()
    await add_pool(protocol="grpc", replicas=[application], capacity=2)
    return application


@pytest.fixture
async def channel(stack):
    url = await stack.frontend.process.announced("gRPC")
    with grpc.insecure_channel(url.removeprefix("http://"), OPTIONS) as channel:
        yield channel


@pytest.fixture
def talk(channel):
    """Opens a call that streams both ways, with one message exchanged. Returns it, and how to say more."""
    outboxes = []

    def talk():
        outboxes.append(outbox := queue.SimpleQueue())
        call = channel.stream_stream("/test.App/Talk")(iter(outbox.get, None), **MAIN)
        outbox.put(b"hello")
        assert next(call) == b"HELLO"
        return call, outbox.put

    yield talk
    for outbox in outboxes:
        outbox.put(None)


def unary(channel, method, request=b"", **options):
    """Starts a call. `code()` and `result()` wait for its end."""
    path = method if "/" in method else f"/test.App/{method}"
    return channel.unary_unary(path).future(request, **MAIN | options)


async def test_a_unary_call_keeps_its_metadata_deadline_and_trailers(application, channel):
    metadata = [("application", "main"), ("note", "kept"), ("note-bin", b"\x01\xfe")]

    call = unary(channel, "Echo", b"ping", metadata=metadata)

    assert call.result() == b"ping"
    assert dict(call.initial_metadata()).items() >= {
        ("opening", "hello"),
        ("x-capq-replica", application.url),
    }
    assert dict(call.trailing_metadata()) == {"closing": "goodbye", "closing-bin": b"\x00\xff"}
    (arrival,) = application.arrivals
    assert arrival.metadata.items() >= set(metadata)
    assert arrival.remaining_s < 2 * PATIENCE_S


async def test_the_http_port_serves_grpc_too(stack, application):
    with grpc.insecure_channel(stack.frontend.url.removeprefix("http://"), OPTIONS) as channel:
        assert [unary(channel, "Echo", b"%d" % n).result() for n in range(3)] == [b"0", b"1", b"2"]


@pytest.mark.parametrize("count", [0, 100])
async def test_a_server_streams(application, channel, count):
    call = channel.unary_stream("/test.App/Download")(b"%d" % count, **MAIN)

    assert list(call) == [PIECE] * count
    assert call.code() is StatusCode.OK


@pytest.mark.parametrize("count", [0, 100])
async def test_a_client_streams(application, channel, count):
    pieces = [os.urandom(50_000) for _ in range(count)]

    assert channel.stream_unary("/test.App/Upload")(iter(pieces), **MAIN) == b"".join(pieces)


async def test_both_stream_in_turn_under_one_slot(stack, application, talk):
    call, say = talk()

    say(b"again")
    assert next(call) == b"AGAIN"
    await stack.broker.until(in_flight=1)
    say(None)

    assert list(call) == []
    assert call.code() is StatusCode.OK


async def test_messages_far_larger_than_any_window_pass_both_ways(application, channel):
    message = os.urandom(12 << 20)

    calls = [unary(channel, "Echo", message) for _ in range(3)]

    assert [call.result() == message for call in calls] == [True] * 3


async def test_a_client_that_stops_reading_slows_its_server_and_no_other_call(application, channel):
    call = channel.unary_stream("/test.App/Download")(b"1000000", **MAIN)
    next(call)
    (arrival,) = application.arrivals

    async def has_stalled():
        before = arrival.pieces_sent
        await asyncio.sleep(0.2)
        return arrival.pieces_sent == before

    await eventually(has_stalled)
    assert arrival.pieces_sent * len(PIECE) < 100 << 20
    assert unary(channel, "Echo", b"ping").result() == b"ping"
    call.cancel()


@pytest.mark.parametrize("code", ["INVALID_ARGUMENT", "INTERNAL", "UNAVAILABLE"])
async def test_an_error_status_passes_with_its_message_and_trailers(application, channel, code):
    call = unary(channel, "Fail", code.encode())

    assert (call.code().name, call.details()) == (code, "it did not wörk")
    assert dict(call.trailing_metadata())["closing"] == "sorry"
    assert len(application.arrivals) == 1


async def test_an_error_status_may_follow_messages_while_the_client_still_sends(application, talk):
    call, say = talk()

    say(b"fail")

    assert (call.code(), call.details()) == (StatusCode.DATA_LOSS, "as asked")


async def test_a_cancel_reaches_the_server_and_spares_the_other_calls(stack, application, talk):
    (cancelled, _), (other, say) = talk(), talk()

    cancelled.cancel()

    await eventually(lambda: [each.is_over for each in application.arrivals], equals=[True, False])
    await stack.broker.until(in_flight=1)
    say(b"still here")
    assert next(other) == b"STILL HERE"
    other.cancel()


async def test_a_deadline_ends_the_call_on_both_sides(stack, application, channel):
    async def has_arrived():  # on a busy machine the deadline may pass first
        assert unary(channel, "Hang", timeout=0.3).code() is StatusCode.DEADLINE_EXCEEDED
        return application.arrivals

    await eventually(has_arrived)

    await eventually(lambda: all(each.is_over for each in application.arrivals))


async def test_a_server_that_notices_the_deadline_first_has_not_failed(stack, application):
    headers = {"content-type": "application/grpc", "te": "trailers", "grpc-timeout": "50m"}

    answer = await stack.client("h2").post(bytes(5), path="/test.App/Hang", headers=headers)

    assert answer.headers["grpc-status"] == "4"


async def test_calls_past_the_capacity_wait_and_one_that_gives_up_never_arrives(
    stack, application, channel, talk
):
    (first, say_to_first), (second, _) = talk(), talk()
    patient, impatient = unary(channel, "Echo", b"ping"), unary(channel, "Echo")
    await stack.broker.until(in_flight=2, waiting=2)

    impatient.cancel()
    await stack.broker.until(waiting=1)
    say_to_first(None)

    assert (list(first), patient.result()) == ([], b"ping")
    assert len(application.arrivals) == 3
    second.cancel()


async def test_a_replica_that_dies_mid_call_is_unavailable(application, talk):
    call, _ = talk()

    application.stop()

    assert call.code() is StatusCode.UNAVAILABLE


async def test_a_silent_call_is_ended_by_the_tunnel_timer(add_pool, new_application, channel):
    await add_pool(protocol="grpc", replicas=[new_application()], timeouts={"tunnel": "1s"})
    outbox = queue.SimpleQueue()
    outbox.put(b"hello")

    call = channel.stream_stream("/test.App/Talk")(iter(outbox.get, None), **MAIN)
    with pytest.raises(grpc.RpcError):
        list(call)
    outbox.put(None)

    assert call.code() is StatusCode.DEADLINE_EXCEEDED
    assert "tunnel" in call.details()


async def test_a_call_moves_on_from_a_replica_that_cannot_be_reached(add_pool, new_application, channel):
    dead, alive = new_application(), new_application()
    await add_pool(protocol="grpc", replicas=[dead, alive], health={"interval": "1h"})

    dead.stop()

    upload = channel.stream_unary("/test.App/Upload")
    assert [upload(iter([b"a", b"b"]), **MAIN) for _ in range(4)] == [b"ab"] * 4


async def test_the_application_metadata_chooses_the_pool(add_pool, application, new_application, channel):
    other = new_application()
    await add_pool("ranker/grpc", protocol="grpc", application="ranker", replicas=[other])

    chosen = unary(channel, "Echo", metadata=[("application", "ranker")])
    unknown = unary(channel, "Echo", metadata=[("application", "nobody")])
    unnamed = unary(channel, "Echo", metadata=[])

    assert dict(chosen.initial_metadata())["x-capq-replica"] == other.url
    assert (unknown.code(), unnamed.code()) == (StatusCode.NOT_FOUND, StatusCode.NOT_FOUND)
    assert "main, ranker" in unknown.details()
    assert application.arrivals == []


async def test_a_call_that_names_no_application_goes_to_the_fallback(add_pool, new_application, channel):
    replica, fallback = new_application(), new_application()
    await add_pool(protocol="grpc", replicas=[replica], fallback=fallback)

    codes = [unary(channel, LIST_APPLICATIONS, metadata=[]).code(), unary(channel, "Echo").code()]

    assert codes == [StatusCode.OK] * 2
    assert [each.metadata.get("application") for each in fallback.arrivals] == [None]
    assert len(replica.arrivals) == 1


async def test_rays_health_method_takes_a_replica_out_and_back(stack, add_pool, new_application, channel):
    application = new_application()
    await add_pool(protocol="grpc", replicas=[application], health={"path": RAY_HEALTHZ})

    application.is_healthy = False
    await stack.broker.until_state(application, "DOWN")
    assert unary(channel, "Echo").code() is StatusCode.UNAVAILABLE

    application.is_healthy = True
    await stack.broker.until_state(application, "UP")
    assert unary(channel, "Echo").code() is StatusCode.OK


async def test_the_standard_health_check_is_the_default(stack, add_pool, new_application):
    application = new_application(has_standard_check=True)
    await add_pool(protocol="grpc", replicas=[application])

    application.standard_check.set("", HealthCheckResponse.NOT_SERVING)

    await stack.broker.until_state(application, "DOWN")
    assert "not serving" in (await stack.broker.replica(application)).detail


async def test_the_broker_outlives_a_probe_that_is_cancelled(stack, add_pool, new_application):
    silent = new_application()
    await add_pool(protocol="grpc", replicas=[silent])
    hanging = {"path": "/test.App/Hang", "timeout": "1h", "interval": "0.1s"}
    await stack.broker.call("SetPool", name="main", settings_json=json.dumps({"health": hanging}))
    await eventually(lambda: silent.arrivals)

    await stack.broker.call("SetPool", name="main", settings_json='{"replicas": []}')

    await eventually(lambda: silent.arrivals[0].is_over)
    await add_pool("next", protocol="grpc", replicas=[new_application()])
