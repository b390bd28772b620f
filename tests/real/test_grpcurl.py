"""An operator with grpcurl and no .proto file: all that it knows comes from server reflection."""

import json
import re
import shlex

import anyio
import pytest

from capq.broker.observe.methods import InspectionMethods
from testbed.client import statuses
from testbed.outside.programs import require
from testbed.waiting import eventually
from tests.real.commands import ROOT, attempt, run

pytestmark = pytest.mark.anyio

SERVICE = "capq.v1.BrokerService"
CAPACITY = 2


class Grpcurl:
    def __init__(self, address):
        self._program = [require("grpcurl"), "-plaintext", "-max-time", 30]
        self._address = address

    async def list(self, *service):
        return (await run(*self._program, self._address, "list", *service)).split()

    async def call(self, method, service=SERVICE, **request):
        return json.loads(await run(*self._command(service, method, request)))

    async def error_of(self, method, **request):
        return (await attempt(*self._command(SERVICE, method, request))).stderr.decode()

    async def pool(self):
        (pool,) = (await self.call("GetStatus"))["pools"]
        return pool

    async def first_answer_to(self, line):
        """Runs a line of the manual. A stream is left after its first message."""
        words = shlex.split(line.replace("127.0.0.1:7771", self._address))
        async with await anyio.open_process([self._program[0], *words[1:]], stderr=None) as process:
            output = b""
            async for output_part in process.stdout:
                if b"\n}\n" in (output := output + output_part):
                    break
            if "WatchStatus" in line:
                process.terminate()
        return json.JSONDecoder().raw_decode(output.decode())[0]

    def _command(self, service, method, request):
        return [*self._program, "-d", json.dumps(request), self._address, f"{service}/{method}"]


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, link):
    return await shared_lab.stack(capacity=CAPACITY, link=link)


@pytest.fixture
def grpcurl(stack):
    return Grpcurl(stack.broker.address)


async def test_it_lists_the_service_and_its_methods(grpcurl):
    assert {SERVICE, "grpc.health.v1.Health"} <= set(await grpcurl.list())

    methods = {method.removeprefix(f"{SERVICE}.") for method in await grpcurl.list(SERVICE)}
    assert {"Session", "Acquire", "Renew", "Release", "GetStatus"} <= methods


async def test_it_checks_health(grpcurl):
    assert await grpcurl.call("Check", service="grpc.health.v1.Health") == {"status": "SERVING"}


async def test_it_reads_the_queue_under_load(stack, grpcurl):
    stack.replica.hold()
    answers = await stack.client().send_many(CAPACITY + 5)
    await stack.broker.until(in_flight=CAPACITY, waiting=5)

    pool = await grpcurl.pool()
    assert (pool["name"], pool["in_flight"], pool["waiting"]) == ("default", CAPACITY, 5)
    (replica,) = pool["replicas"]
    assert (replica["url"], replica["state"]) == (stack.replica.url, "REPLICA_STATE_UP")
    assert (replica["capacity"], replica["in_flight"]) == (CAPACITY, CAPACITY)

    stack.replica.release()
    assert await statuses(answers) == [200] * len(answers)
    await stack.broker.until(in_flight=0)
    pool = await grpcurl.pool()
    assert (pool["in_flight"], pool["waiting"]) == (0, 0), "zeros must be shown, not left out"


async def test_it_acquires_renews_and_releases_a_slot(stack, grpcurl):
    lease = await grpcurl.call("Acquire", ttl_s=60)
    assert (lease["replica"], lease["ttl_s"]) == (stack.replica.url, 60)
    assert (await grpcurl.pool())["in_flight"] == 1

    assert await grpcurl.call("Renew", lease_id=lease["lease_id"], ttl_s=90) == {"ttl_s": 90}
    assert (await grpcurl.pool())["in_flight"] == 1

    assert await grpcurl.call("Release", lease_id=lease["lease_id"]) == {"released": True}
    assert (await grpcurl.pool())["in_flight"] == 0
    assert "NotFound" in await grpcurl.error_of("Renew", lease_id=lease["lease_id"])


async def test_http_requests_wait_for_the_slots_that_it_holds(stack, grpcurl):
    leases = [await grpcurl.call("Acquire", ttl_s=60) for _ in range(CAPACITY)]
    answer = await stack.client().send()
    await stack.broker.until(in_flight=CAPACITY, waiting=1)
    assert stack.replica.arrivals == []

    for lease in leases:
        await grpcurl.call("Release", lease_id=lease["lease_id"])
    assert (await answer).status == 200


async def test_the_manual_has_a_line_that_works_for_each_inspection_call(stack, grpcurl):
    lines = re.findall(r"^grpcurl .*", (ROOT / "docs/inspection.md").read_text(), re.MULTILINE)
    client = stack.client()
    await client.post(headers={"x-request-id": "my-request"})
    await stack.broker.until(in_flight=0)
    stack.replica.hold()
    held = await client.send_many(CAPACITY + 3)
    await stack.broker.until(in_flight=CAPACITY, waiting=3)

    async def has_history():
        return (await stack.broker.call("GetHistory")).samples

    await eventually(has_history)
    answers = {line.rpartition("/")[2]: await grpcurl.first_answer_to(line) for line in lines}

    assert set(answers) == {name for name in vars(InspectionMethods) if name[0].isupper()}
    assert answers["GetStatus"]["pools"][0]["waiting"] == 3
    assert answers["WatchStatus"]["status"]["pools"][0]["waiting"] == 3
    assert "in_flight" in answers["GetHistory"]["samples"][-1]
    (frontend,) = answers["ListFrontends"]["frontends"]
    assert (frontend["is_frontend"], frontend["in_flight"], frontend["waiting"]) == (True, CAPACITY, 3)
    assert [each["frontend"] for each in answers["ListWaiters"]["waiters"]] == [frontend["name"]] * 3
    assert [each["replica"] for each in answers["ListLeases"]["leases"]] == [stack.replica.url] * CAPACITY
    newest = answers["ListRecentRequests"]["requests"][0]
    assert (newest["request_id"], newest["outcome"]) == ("my-request", "OUTCOME_SERVED")
    assert answers["Explain"]["replica"] == stack.replica.url

    stack.replica.release()
    assert await statuses(held) == [200] * len(held)
