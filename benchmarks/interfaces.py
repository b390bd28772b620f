"""CPU for each feature through each interface, on a small and a large input. It needs Linux.

A figure is the CPU time of `capq serve` and its helpers. For a command and the Python client, it is the
caller's. The last column is the small figure over a plain request's.
"""

import asyncio
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial

import aiohttp
import grpc
import psutil

from benchmarks.cost.rig import KEY, instant_replicas
from benchmarks.resilience.rig import audited_lab
from benchmarks.routers import CAPQ
from benchmarks.size import sized
from capq.batches import layout
from capq.client import Client
from capq.net.brokers import SERVICE
from capq.v1 import broker_pb2 as pb
from testbed.batches import ENDED, jsonl, line
from testbed.broker import CLIENT_OPTIONS, request_for
from testbed.prompts import CHAT, prose
from testbed.waiting import eventually

# Each is the small input and the large one.
PROMPT_BYTES = 1000, 2_000_000
TOOL_CALLS = 1, 1000
LINES = 10, 5000
COUNTS = 3, 1000  # Of replicas, tenants, files and batches. A tenth have a key.
SIZES = sized(2, 1)
SAMPLE_S = sized(0.3, 0)
HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
TENANT = "team-0"


class Server:
    """A `capq serve` with `count` of everything, and the ways to call it."""

    async def start(self, lab, stack, replica_url, echo_url, count):
        self.lab, store = lab, lab.directory / "store"
        pools = {
            "chat": {"replicas": [f"{replica_url}/{n}" for n in range(count)], "capacity": 64},
            "echo": {"replicas": [echo_url], "capacity": 64, "protocol": "grpc"},
        }
        tenants = {f"team-{n}": {"keys": [f"{KEY}-{n}" if n else KEY]} for n in range(count)}
        batches = {"serve": "always", "store": str(store)}
        lab.configure(pools=pools, tenants=tenants, frontend={"batches": batches})
        fill_store(store / "batches", count)
        self.broker, frontend = await lab.serve("--config", lab.config_file)
        self.url, self._process = frontend.url, psutil.Process(frontend.process.pid)
        self.admin_url = (await frontend.process.announced("Metrics")).removesuffix("/metrics")
        await eventually(lambda: frontend.process.log.count(" is up") > count, timeout=60)
        self.http = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        self.channel, self.front_channel = [
            await stack.enter_async_context(grpc.aio.insecure_channel(address, CLIENT_OPTIONS))
            for address in (self.broker.address, self.url.removeprefix("http://"))
        ]
        for n in range(count // 10 + 1):
            await self.call("CreateKey", tenant=f"team-{n}")
        await self.get("/v1/files")  # This loads the code of batches.
        return self

    def cpu_s(self):
        """Reads Linux's clock of the process, since a count of ticks is too coarse, and adds its helpers'."""
        return sum(self._process.cpu_times()[2:4]) + time.clock_gettime((~self._process.pid << 3) | 2)

    async def cost_s(self, work, clock=None):
        """Repeats `work` for `SAMPLE_S`. Gives its median CPU, which leaves out most probes and samples."""
        clock, costs_s, end = clock or self.cpu_s, [], time.monotonic() + SAMPLE_S
        while not costs_s or time.monotonic() < end:
            before_s = clock()
            await work()
            costs_s.append(clock() - before_s)
        return statistics.median_low(costs_s)

    async def warm_cost_s(self, work, clock=None):
        await work()
        return await self.cost_s(work, clock)

    async def get(self, path):
        async with self.http.get(self.url + path, headers=HEADERS) as answer:
            return await answer.json()

    async def post(self, path, body, headers=HEADERS):
        async with self.http.post(self.url + path, data=body, headers=headers) as answer:
            return await answer.read()

    async def admin(self, path):
        async with self.http.get(self.admin_url + path) as answer:
            await answer.read()

    async def call(self, method, **fields):
        request = request_for(method, **fields).SerializeToString()
        return await self.channel.unary_unary(f"/{SERVICE}/{method}")(request)

    async def command(self, *arguments):
        ours = {
            "CAPQ_BROKER": self.broker.address,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
        }
        options = {"env": os.environ | ours, "stdout": subprocess.DEVNULL, "check": True}
        await asyncio.to_thread(subprocess.run, [*CAPQ, *arguments], **options)

    async def upload(self, content):
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", content, filename="input.jsonl")
        return json.loads(await self.post("/v1/files", form, {"authorization": HEADERS["authorization"]}))

    async def run_batch(self, content):
        file = await self.upload(content)
        asked = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
        batch = json.loads(await self.post("/v1/batches", json.dumps(asked)))
        while batch["status"] not in ENDED:
            await asyncio.sleep(0.2)
            batch = await self.get(f"/v1/batches/{batch['id']}")
        assert batch["request_counts"]["completed"] == content.count(b"\n"), batch


def fill_store(folder, count):
    """Writes files and ended batches straight into a store, which is far quicker than running them."""
    mark, now = "0" * 8, int(time.time())
    objects = {"mark": mark.encode()}
    for _ in range(count):
        file = layout.File(layout.new_id(layout.FILE, mark), 1, "input.jsonl", "batch", now, now + 3600)
        name, path = layout.new_id(layout.BATCH, mark), layout.path_of(TENANT, file.id)
        batch = layout.Batch(name, TENANT, "", "", CHAT, file.id, "24h", now, now + 3600, 3600, None)
        objects |= {f"files/{path}": layout.pack(file), f"contents/{path}/0": b"\n"}
        objects[f"batches/{batch.path}"] = layout.pack(batch)
        objects[f"ends/{batch.path}"] = layout.pack(layout.Progress("completed"))
    for key, data in objects.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)


def chat_of(size):
    return {"model": "m", "messages": [{"role": "user", "content": prose(size)}]}


def conversation_of(calls):
    """Makes an agent's conversation in the Messages API, with a result of 1 KB for each call of a tool."""
    messages = [{"role": "user", "content": "Mend the test."}]
    for n in range(calls):
        call = {"type": "tool_use", "id": f"call_{n}", "name": "read", "input": {"path": f"{n}.py"}}
        result = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": prose(1000)}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"name": "read", "input_schema": {"type": "object"}}]
    return {"model": "m", "max_tokens": 10, "tools": tools, "messages": messages}


def commands_cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


async def by_input(server):
    """Yields the name and the cost of each case, for its small input and then for its large one."""
    h2 = server.lab.client(server.url, "h2")
    connection, echo = await h2.connect(), server.front_channel.unary_unary("/bench.Echo/Echo")
    metadata = [("authorization", HEADERS["authorization"]), ("application", "echo")]

    async def over_http2(body):
        assert (await h2.post(body, headers=HEADERS, over=connection)).status == 200

    async def translate(body):
        assert json.loads(await server.post("/v1/messages", body))["type"] == "message"

    async def lease(client, body):
        async with client.acquire(body=body, tenant=TENANT):
            pass

    async with Client(server.broker.address) as client:
        for size, calls, lines in list(zip(PROMPT_BYTES, TOOL_CALLS, LINES, strict=True))[:SIZES]:
            chat = chat_of(size)
            body, conversation = json.dumps(chat).encode(), json.dumps(conversation_of(calls)).encode()
            cases = {
                "HTTP/1.1: a prompt of 1 KB, 2 MB": [partial(server.post, CHAT, body)],
                "HTTP/2: the same": [partial(over_http2, body)],
                "gRPC passthrough: the same": [partial(echo, body, metadata=metadata)],
                "Python client: the same": [partial(lease, client, chat), time.process_time],
                "Messages as chat: 1, 1,000 tool calls": [partial(translate, conversation)],
            }
            for name, case in cases.items():
                yield name, await server.warm_cost_s(*case)
            content = jsonl(line(n, chat_of(200)) for n in range(lines))
            yield "A batch of 10, 5,000 lines", await server.cost_s(partial(server.run_batch, content))


async def by_count(server):
    """Yields the name and the cost of each case that may depend on how many of everything there are."""
    body = json.dumps(chat_of(PROMPT_BYTES[0]))

    async def lease():
        granted = pb.AcquireResponse.FromString(await server.call("Acquire", pool="chat", tenant=TENANT))
        await server.call("Release", lease_id=granted.lease_id)

    calls = {
        "HTTP/1.1: a chat": partial(server.post, CHAT, body),
        "HTTP/1.1: list models": partial(server.get, "/v1/models"),
        "HTTP/1.1: list 20 files": partial(server.get, "/v1/files?limit=20"),
        "HTTP/1.1: list 20 batches": partial(server.get, "/v1/batches"),
        "HTTP/1.1: upload a file": partial(server.upload, b"\n"),
        "gRPC: Acquire and Release": lease,
        "gRPC: GetStatus": partial(server.call, "GetStatus"),
        "Dashboard: GetStatus": partial(server.admin, "/api/GetStatus"),
        "Dashboard: GetHistory": partial(server.admin, "/api/GetHistory"),
        "Dashboard: ListRecentRequests": partial(server.admin, "/api/ListRecentRequests"),
        "Metrics": partial(server.admin, "/metrics"),
    }
    for name, work in calls.items():
        yield name, await server.cost_s(work)
    await server.post(CHAT, body, HEADERS | {"x-request-id": "ID"})
    for words in ("--help", "status", "explain ID", "usage", "key list", "batch list", "check"):
        flags = ["--config", server.lab.config_file] if words == "check" else []
        work = partial(server.command, *words.split(), *flags)
        yield f"capq {words}", await server.cost_s(work, commands_cpu_s)


@contextlib.asynccontextmanager
async def echo_service():
    """Yields the URL of a gRPC service that answers with its request."""

    async def echo(request, _):
        return request

    server, methods = grpc.aio.server(), {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench.Echo", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await server.stop(None)


def report(title, costs, plain_s):
    print(f"{title:42}{'Small, ms':>10}{'Large, ms':>11}{'Large/small':>13}{'Small/plain':>13}")
    for name, (small_s, *others) in costs.items():
        large_s = others[0] if others else small_s
        ratios = f"{large_s / small_s:13.1f}{small_s / plain_s:13.1f}"
        print(f"  {name:40}{1000 * small_s:10.2f}{1000 * large_s:11.2f}{ratios}")


async def main(replica_url):
    inputs, counts = {}, {}
    for count in COUNTS[:SIZES]:
        async with echo_service() as echo_url, audited_lab() as lab, contextlib.AsyncExitStack() as stack:
            server = await Server().start(lab, stack, replica_url, echo_url, count)
            async for name, cost_s in by_count(server):
                counts.setdefault(name, []).append(cost_s)
            if count == COUNTS[0]:
                async for name, cost_s in by_input(server):
                    inputs.setdefault(name, []).append(cost_s)
    plain_s = next(iter(inputs.values()))[0]
    report("By the size of the input", inputs, plain_s)
    report("With 3, 1,000 of everything", counts, plain_s)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    with instant_replicas() as replicas:
        asyncio.run(main(replicas[0]))
