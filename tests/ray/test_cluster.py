"""The router and the follower with a real Ray cluster. Replicas are slow to start, so tests share them."""

import asyncio
import signal
import uuid

import grpc
import pytest

from testbed.outside.ray_cluster import local_cluster
from testbed.waiting import eventually
from tests.ray import require_ray

require_ray()

import ray  # noqa: E402
from ray import serve  # noqa: E402
from ray.serve._private.common import DeploymentID  # noqa: E402
from ray.serve.config import RequestRouterConfig  # noqa: E402
from ray.serve.generated import serve_pb2, serve_pb2_grpc  # noqa: E402

from tests.ray.replica import Model  # noqa: E402

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(300),
    # Ray warns of its own future, and leaves files and processes to the collector.
    pytest.mark.filterwarnings(
        "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::ResourceWarning"
    ),
]

STARTS_S = 60  # for a replica to start on a busy machine
POOL = "model/Model"
ROUTER_KWARGS = {"max_fault_retries": 1000, "pool_settings": {"placement": "round-robin"}}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(RAY_SERVE_ENABLE_DIRECT_INGRESS="1") as address:
        yield address
        serve.shutdown()


@pytest.fixture(scope="module")
async def broker(shared_lab):
    return await shared_lab.broker()


@pytest.fixture(scope="module")
async def proxy(cluster, shared_lab):
    """The URL of Ray's own proxy."""
    http_port, grpc_port = shared_lab.port(), shared_lab.port()
    await asyncio.to_thread(
        serve.start,
        http_options={"host": "127.0.0.1", "port": http_port.number},
        grpc_options={
            "port": grpc_port.number,
            "grpc_servicer_functions": [
                f"{serve_pb2_grpc.__name__}.add_UserDefinedServiceServicer_to_server"
            ],
        },
    )
    return f"http://{http_port.address}"


@pytest.fixture(scope="module")
async def handle(proxy, broker):
    """For a deployment with two slots a replica, and one replica between tests."""
    router = RequestRouterConfig(
        request_router_class="capq.ray.CapqRouter",
        request_router_kwargs={"broker": broker.address} | ROUTER_KWARGS,
    )
    deployment = deployment_of(max_ongoing_requests=2, request_router_config=router)
    return await asyncio.to_thread(
        serve.run, deployment, name="model", route_prefix="/model", external_scaler_enabled=True
    )


@pytest.fixture
def gate(tmp_path):
    """A call that is given this file's name stays open until the file exists."""
    yield (gate := tmp_path / "gate")
    gate.touch()


@pytest.fixture(autouse=True)
async def audit(shared_lab):
    yield
    try:
        await shared_lab.audit()
    finally:
        await shared_lab.tidy()


def deployment_of(**options):
    return serve.deployment(
        Model, ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1, **options
    ).bind()


async def scale(count):
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    await controller.update_deployment_replicas.remote(DeploymentID("Model", "model"), count)


async def until(broker, name, **wanted):
    __tracebackhide__ = True

    async def seen():
        pools = {pool.name: pool for pool in (await broker.status()).pools}
        return name in pools and {field: getattr(pools[name], field) for field in wanted}

    await eventually(seen, equals=wanted, timeout=STARTS_S)


async def until_held(gate, count):
    await eventually(lambda: len(list(gate.parent.glob("held-*"))), equals=count)


async def test_every_way_that_a_call_ends_returns_its_slot(handle, broker, gate):
    assert await handle.hold.remote()
    with pytest.raises(ZeroDivisionError):
        await handle.fail.remote()
    async with handle.hold.choose_replica() as selection:
        assert await handle.hold.dispatch(selection)
    async with handle.hold.choose_replica():  # never used
        await until(broker, POOL, in_flight=1)
    await until(broker, POOL, in_flight=0, grants=4)

    stream = handle.options(stream=True).stream.remote(gate)
    assert await anext(stream) == "first"
    running, waiting = handle.hold.remote(gate), handle.hold.remote(gate)
    await until(broker, POOL, in_flight=2, waiting=1)
    waiting.cancel()
    await until(broker, POOL, in_flight=2, waiting=0)
    running.cancel()
    await until(broker, POOL, in_flight=1)
    gate.touch()
    assert [part async for part in stream] == ["last"]


async def test_a_replica_that_is_full_of_other_work_rejects_and_later_serves(handle, broker, gate):
    others = asyncio.gather(*(handle.broadcast("hold", gate).results_async() for _ in range(2)))  # no slots
    await until_held(gate, 2)
    before = (await broker.pool(POOL)).releases
    response = handle.hold.remote()

    async def rejected_twice():
        return (await broker.pool(POOL)).releases >= before + 2

    await eventually(rejected_twice)
    gate.touch()
    assert await others == [[await response]] * 2


async def test_a_deployment_scales_and_survives_a_broker_restart(shared_lab, handle, broker, proxy, gate):
    responses = [handle.hold.remote(gate) for _ in range(6)]
    await until(broker, POOL, capacity=2, in_flight=2, waiting=4)
    await scale(2)
    await until(broker, POOL, capacity=4, in_flight=4, waiting=2)
    await until_held(gate, 4)  # a grant that is on its way, or is handed back, would be made again

    await shared_lab.restart(broker, signal.SIGKILL)
    await broker.until(recovering=False)
    await until(broker, POOL, capacity=4, in_flight=4, waiting=2, grants=0)
    gate.touch()
    assert len({await response for response in responses}) == 2
    await until(broker, POOL, in_flight=0, grants=2)

    client = shared_lab.client(proxy)

    async def replicas_used(headers):
        return len({(await client.get("/model", headers=headers)).text for _ in range(6)})

    async def replicas_used_for_a_model():  # a new one each time, as the proxy may hear of its holder late
        model = uuid.uuid4().hex
        await client.get("/model", headers={"serve_multiplexed_model_id": model})
        await eventually(lambda: is_loaded(model, handle))
        return await replicas_used({"serve-multiplexed-model-id": model})

    await eventually(lambda: replicas_used({}), equals=2)
    await eventually(replicas_used_for_a_model, equals=1)

    await scale(1)
    await until(broker, POOL, capacity=2)
    await eventually(lambda: len(replicas_of(handle)), equals=1)  # the proxy's router may have heard first
    assert len({await handle.hold.remote() for _ in range(4)}) == 1


def replicas_of(handle):
    return list(handle._router._asyncio_router.request_router.curr_replicas.values())


def is_loaded(model, handle):
    return any(model in replica.multiplexed_model_ids for replica in replicas_of(handle))


async def test_a_frontend_follows_the_applications(shared_lab, cluster, handle, broker, proxy, gate):
    follower = shared_lab.spawn("ray", "follow", "--address", cluster, "--broker", broker.address)
    frontend = await shared_lab.frontend(broker.address)
    client = shared_lab.client(frontend.url)

    async def routes(client=client):
        answer = await client.get("/-/routes")
        return answer.status == 200 and answer.json

    async def pool_names():
        return {pool.name for pool in (await broker.status()).pools}

    async def until_usable(name):
        """The frontend hears later than the broker, and until then it would use the fallback."""
        await until(broker, name, capacity=2)
        (replica,) = (await broker.pool(name)).replicas
        await client.until_body_has("/health", f"{replica.url} UP")

    def grpc_calls():
        with grpc.insecure_channel(client.authority, [("grpc.enable_http_proxy", 0)]) as channel:
            answer = serve_pb2_grpc.UserDefinedServiceStub(channel).Method1(
                serve_pb2.UserDefinedMessage(name="capq"), metadata=[("application", "model")], timeout=30
            )
            listed = serve_pb2_grpc.RayServeAPIServiceStub(channel).ListApplications(
                serve_pb2.ListApplicationsRequest(), timeout=30
            )
        return answer.greeting, list(listed.application_names)

    # It finds what was deployed before it, over HTTP and gRPC.
    await eventually(routes, equals={"/model": "model"}, timeout=STARTS_S)
    await until_usable("model/grpc")
    assert await asyncio.to_thread(grpc_calls) == ("hello, capq", ["model"])
    await until(broker, "model/grpc", grants=1)
    assert await client.status_of("/elsewhere") == 404

    # Scaling up gives its waiters room, and a new broker gets the pools again.
    await until_usable("model")
    answers = await client.send_many(5, b"", method="GET", path=f"/model?gate={gate}")
    await until(broker, "model", in_flight=2, waiting=3)
    await scale(2)
    await until(broker, "model", capacity=4, in_flight=4, waiting=1)
    await shared_lab.restart(broker, signal.SIGKILL)
    await broker.until(recovering=False)
    await until(broker, "model", capacity=4, in_flight=4, waiting=1)
    gate.touch()
    assert [(await answer).status for answer in answers] == [200] * 5
    assert len({answer.text for answer in answers}) == 2
    await scale(1)
    await until(broker, "model", capacity=2)

    # An application with no replica is woken through the fallback.
    asleep = deployment_of(autoscaling_config={"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1})
    await asyncio.to_thread(serve.run, asleep, name="asleep", route_prefix="/asleep")
    await eventually(routes, equals={"/model": "model", "/asleep": "asleep"})
    await eventually(lambda: routes(shared_lab.client(proxy)), equals=await routes())
    await until(broker, "asleep", capacity=0)
    woken = await client.send(b"", method="GET", path="/asleep")
    await until(broker, "asleep", capacity=5, grants=0)
    assert (await woken).status == 200

    await asyncio.to_thread(serve.delete, "asleep", _blocking=False)
    await eventually(routes, equals={"/model": "model"}, timeout=STARTS_S)
    await eventually(pool_names, equals={"model", "model/grpc", POOL})  # They are removed one by one.

    follower.signal(signal.SIGTERM)
    assert await follower.exit_code() == 0
