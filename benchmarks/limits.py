"""How long a stream stalls while capq is at one of its limits: `python -m benchmarks.limits [CASE...]`.

Each case has a new `capq serve` under a cap on memory. A stream beside the load has an event every 5 ms, and
its stall is the most CPU time that capq's process used between two of them.
"""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import re
import resource
import signal
import socket
import sys
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anyio
import psutil

from benchmarks.cost.rig import instant_replicas
from benchmarks.resilience.rig import audited_lab
from benchmarks.size import IS_SMALL, sized
from capq.apis.prompts import MAX_DEPTH
from capq.config.document import MAX_FILE_BYTES
from capq.config.sections import GIB, KIB, MIB
from testbed.prompts import CHAT
from testbed.waiting import eventually

GOAL_MS = 250
MEMORY = 2 * GIB
EVENT_GAP_S = 0.005
PATIENCE_S = 120
SETTLE_S = sized(2.5, 0)  # The broker samples its fleet every two seconds.
MOST = 10_000  # Of pools, replicas, tenants and waiters.
HELD = f"/held{CHAT}"
FILLED = "/beside/v1/embeddings"
KEY = {"authorization": "Bearer key"}


class Ticker(BaseHTTPRequestHandler):
    """A replica whose completions never end, and whose chats never begin. Its heads are as large as asked."""

    def do_GET(self):
        self.send_response(200 if self.path.endswith("/health") else 404)
        self.send_header("content-length", "0")
        self.end_headers()

    def do_POST(self):
        with contextlib.suppress(OSError):
            if size := self.headers["x-filler-size"]:
                self.wfile.write(b"HTTP/1.0 200 OK\r\nx-filler: %b\r\n\r\n{}" % (b"x" * int(size)))
                self.connection.shutdown(socket.SHUT_WR)
            elif self.path.endswith("/v1/completions"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
                while True:
                    self.wfile.write(b'data: {"choices":[{"text":"word"}]}\n\n')
                    time.sleep(EVENT_GAP_S)
            while self.rfile.read1():
                pass

    def log_message(self, *_):
        pass


def run_ticker(pipe):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Ticker)
    pipe.send(f"http://127.0.0.1:{server.server_port}")
    server.serve_forever()


def watch_stream(pipe, authority, pid):
    """Reads the stream until it is asked for its longest stall. As a process, it never waits for the load."""
    capq, connection = psutil.Process(pid), http.client.HTTPConnection(authority)
    connection.request("POST", "/beside/v1/completions", '{"prompt":"Hello","stream":true}', KEY)
    stream = connection.getresponse()
    longest_s, last_s = 0.0, sum(capq.cpu_times()[:2])
    assert stream.status == 200, stream.read()
    pipe.send("watching")
    while not pipe.poll():
        if not stream.readline():
            raise ConnectionError("the stream was cut")
        now_s = sum(capq.cpu_times()[:2])
        longest_s, last_s = max(longest_s, now_s - last_s), now_s
    pipe.send(longest_s)


@contextlib.contextmanager
def in_process(target, *arguments):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


class Bench:
    """One `capq serve`. Its pool `instant` answers at once, and /held has one slot that is never freed."""

    def __init__(self, lab, instant_url, ticker_url):
        self.lab, self.instant_url = lab, instant_url
        self.refusal, self.stall_ms = "", 0
        self._pools = {
            "instant": {"replicas": [instant_url], "capacity": MOST},
            "beside": {"replicas": [ticker_url], "route_prefix": "/beside"},
            "held": {"replicas": [f"{ticker_url}/held"], "route_prefix": "/held", "capacity": 1},
        }

    def configure(self, pools=(), tenants=(), size=0, **others):
        config = {"pools": self._pools | dict(pools), "tenants": {"ours": {"keys": ["key"]}} | dict(tenants)}
        self.lab.config_file.write_text(json.dumps(config | others, indent=1).ljust(size))

    @contextlib.asynccontextmanager
    async def watching(self, **config):
        """Starts capq, and measures the stall while the block runs."""
        self.configure(**config)
        self.broker, frontend = await self.lab.serve("--config", self.lab.config_file)
        self.process = frontend.process
        self.h1, self.h2 = (self.lab.client(frontend.url, protocol) for protocol in ("h1", "h2"))
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (MEMORY, MEMORY))
        first = await self.h1.send(path=FILLED, headers=KEY | {"x-filler-size": 1})
        await eventually(lambda: first.finished, timeout=PATIENCE_S)  # It waits for a first probe.
        with in_process(watch_stream, self.h1.authority, self.process.pid) as watcher:
            await anyio.to_thread.run_sync(watcher.recv)
            yield
            await asyncio.gather(self.h1.close(), self.h2.close(), anyio.sleep(SETTLE_S))
            watcher.send("stop")
            self.stall_ms = round(1000 * await anyio.to_thread.run_sync(watcher.recv))

    async def fill_slot(self):
        await self.h1.send(path=HELD, headers=KEY)
        await self.broker.until(in_flight=2)

    async def post(self, body, **headers):
        answer = await self.h1.post(body, headers=KEY | headers)
        assert answer.status == 200, answer

    async def refused(self, request):
        """Notes how a request past the limit is refused, and how soon."""
        started = time.monotonic()
        answer = await (await request).until_over()
        words = re.search(r'"message": ?"(.*?)"[,}]', answer.text)
        told = f"{answer.status} {words[1] if words else answer.text}" if answer.status else "no answer"
        self.note(answer.reset_code.name if answer.reset_code else told, started)

    async def reload(self, **config):
        """Writes the file anew, and notes the refusal if there is one."""
        self.configure(**config)
        seen, started = len(self.process.log), time.monotonic()
        self.process.signal(signal.SIGHUP)
        outcome = partial(re.search, r"Reloaded the|Reload failed.*?: (.*)")
        if cause := (await eventually(lambda: outcome(self.process.log[seen:]), timeout=PATIENCE_S))[1]:
            self.note(cause.replace(f"{self.lab.directory}/", ""), started)

    async def scrape(self):
        url = await self.process.announced("Metrics")
        connection = http.client.HTTPConnection(url.split("/")[2])
        connection.request("GET", "/metrics")
        await anyio.to_thread.run_sync(lambda: connection.getresponse().read())

    async def until_waiting(self, count):
        async def waiting():
            return (await self.broker.counts())["waiting"]

        await eventually(waiting, equals=count, timeout=PATIENCE_S)

    def peak_memory(self):
        return (
            int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * KIB
        )

    def note(self, refusal, started):
        self.refusal = f"{refusal[:110]} ({time.monotonic() - started:.2f} s)"


def chat_of(message, size):
    """Makes a chat of just under `size` bytes, which repeats one message."""
    return b'{"model":"m","messages":[%b]}' % b",".join([message] * ((size - 30) // (len(message) + 1)))


def text_of(size):
    return chat_of(b'{"role":"user","content":"%b"}' % (b"word " * 200), size)


async def head(bench):
    async with bench.watching():
        await bench.post(text_of(2 * KIB), filler="x" * 63 * KIB)
        await bench.refused(bench.h1.send(headers=KEY | {"filler": "x" * 65 * KIB}))


async def answer_head(bench):
    async with bench.watching():
        over = await bench.h1.connect()  # The test client's parser would refuse so large a head.
        fields = f"host: localhost\r\nauthorization: {KEY['authorization']}\r\nx-filler-size: {255 * KIB}"
        over.write(f"POST {FILLED} HTTP/1.1\r\n{fields}\r\ncontent-length: 2\r\n\r\n{{}}".encode())
        await eventually(lambda: over.unparsed.startswith(b"HTTP/1.1 200"))
        await bench.refused(bench.h1.send(path=FILLED, headers=KEY | {"x-filler-size": MIB}))


async def upload(bench):
    async with bench.watching():
        headers = KEY | {"content-type": "application/octet-stream", "content-length": GIB}
        answer = await bench.h1.send(b"", path="/held/v1/audio/transcriptions", headers=headers, end=False)
        for _ in range(GIB // (8 * MIB)):
            answer.upload(bytes(8 * MIB), end=False)
            await eventually(answer.connection.transport.get_write_buffer_size, equals=0)
        await bench.refused(bench.h1.send(b"", headers=headers | {"content-length": GIB + 1}, end=False))


async def bodies(body, count, bench):
    async with bench.watching():
        await asyncio.gather(*(bench.post(body) for _ in range(count)))


async def nesting(bench):
    async with bench.watching():
        await bench.post(b'{"model":"m","input":%b%b}' % (b"[" * (MAX_DEPTH - 1), b"]" * (MAX_DEPTH - 1)))
        await bench.refused(bench.h1.send(b'{"model":"m","input":%b' % (b"[" * MIB), headers=KEY))


async def waiting_bodies(bench):
    async with bench.watching():
        body = text_of(32 * MIB)
        await bench.fill_slot()
        for count in range(1, GIB // len(body) + 1):
            await bench.h1.send(body, path=HELD, headers=KEY)
            await bench.until_waiting(count)
        await bench.refused(bench.h1.send(body, path=HELD, headers=KEY))


async def waiters(bench):
    async with bench.watching():
        await bench.fill_slot()
        for _ in range(MOST // 1000):
            await bench.h2.send_many(1000, path=HELD, headers=KEY, over=await bench.h2.connect())
        await bench.until_waiting(MOST)
        await bench.refused(bench.h1.send(path=HELD, headers=KEY))


async def streams(bench):
    async with bench.watching():
        await bench.fill_slot()
        over = await bench.h2.connect()
        await bench.h2.send_many(1000, path=HELD, headers=KEY, over=over)
        await bench.refused(bench.h2.send(path=HELD, headers=KEY, over=over))


async def resets(bench):
    async with bench.watching():
        over, started = await bench.h2.connect(), time.monotonic()
        for _ in range(6000):
            over.reset_stream(over.request("POST", CHAT, KEY, b"", False, flush=False), flush=False)
        over.flush()
        await eventually(lambda: over.goaway)
        bench.note(f"GOAWAY {over.goaway.name}", started)


async def pipelining(bench):
    async with bench.watching():
        request, over = b"GET /-/healthz HTTP/1.1\r\nhost: localhost\r\n\r\n", await bench.h1.connect()
        count = 2 * MIB // len(request)
        over.write(request * count)
        await eventually(lambda: over.unparsed.count(b"HTTP/1.1 200"), equals=count, timeout=PATIENCE_S)


async def connections(bench):
    """Opens the default limit's worth, or as many as this machine's limit on open files allows."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    count = min(50_000, most_files // 300 * 100)  # capq keeps a second descriptor for each.
    async with bench.watching(frontend={"limits": {"connections": count}}):
        for _ in range(count // 100):
            await asyncio.gather(*(bench.h1.connect() for _ in range(100)))
        await bench.refused(bench.h1.send(headers=KEY))


def tenants_of(count, weight, _url):
    each = {"requests_per_minute": 600, "weight": weight, "pools": ["instant"]}
    return {"tenants": {f"team-{n}": each | {"keys": [f"key-{n}"]} for n in range(count - 1)}}


def pools_of(count, capacity, url):
    each = {"capacity": capacity}
    pools = {
        f"model-{n}": each | {"route_prefix": f"/{n}", "replicas": [f"{url}/{n}"]} for n in range(count - 3)
    }
    return {"pools": pools}


def replicas_of(count, capacity, url):
    replicas = [f"{url}/{n}" for n in range(count)]
    return {"pools": {"many": {"route_prefix": "/many", "capacity": capacity, "replicas": replicas}}}


async def reloads(config_of, count, bench):
    """Changes every entry. At the limit, it then adds one more."""
    async with bench.watching(**config_of(count, 1, bench.instant_url)):
        await bench.reload(**config_of(count, 2, bench.instant_url))
        if count == MOST:
            await bench.reload(**config_of(count + 1, 2, bench.instant_url))


async def scrapes(config_of, count, bench):
    async with bench.watching(**config_of(count, 1, bench.instant_url)):
        await bench.scrape()


async def file_size(bench):
    async with bench.watching():
        await bench.reload(size=MAX_FILE_BYTES)
        await bench.reload(size=MAX_FILE_BYTES + 1)


SHORT_MESSAGE = b'{"role":"user","content":"a"}'
FLEETS = {"tenants": tenants_of, "pools": pools_of, "replicas": replicas_of}
CASES = {
    # Ten times the usual size.
    "1MiB-prompts": partial(bodies, text_of(MIB), 10),
    "1000-requests": partial(bodies, text_of(10 * KIB), 1000),
    **{f"reload-1000-{name}": partial(reloads, each, 1000) for name, each in FLEETS.items()},
    **{f"scrape-1000-{name}": partial(scrapes, each, 1000) for name, each in FLEETS.items()},
    # The limits of docs/guarantees.md.
    "head": head,
    "answer-head": answer_head,
    "1GiB-upload": upload,
    "2MiB-empty-messages": partial(bodies, chat_of(b"{}", 2 * MIB), 1),
    "2MiB-short-messages": partial(bodies, chat_of(SHORT_MESSAGE, 2 * MIB), 1),
    "32MiB-text": partial(bodies, text_of(32 * MIB), 1),
    "32MiB-of-values": partial(bodies, chat_of(b"{}", 32 * MIB), 1),
    "nesting": nesting,
    "waiting-bodies": waiting_bodies,
    "waiters": waiters,
    "streams": streams,
    "resets": resets,
    "pipelining": pipelining,
    "connections": connections,
    **{f"reload-{MOST}-{name}": partial(reloads, each, MOST) for name, each in FLEETS.items()},
    **{f"scrape-{MOST}-{name}": partial(scrapes, each, MOST) for name, each in FLEETS.items()},
    "16MiB-file": file_size,
}


async def main(names):
    """Returns whether every case met the goal."""
    stalls_ms = []
    print(f"{'Case':22} {'Stall':>8} {'Memory':>9}  Past the limit")
    with instant_replicas() as (instant_url, _), in_process(run_ticker) as ticker:
        ticker_url = ticker.recv()
        for name in names:
            async with audited_lab() as lab:
                await CASES[name](bench := Bench(lab, instant_url, ticker_url))
                memory = bench.peak_memory() // MIB
                print(f"{name:22} {bench.stall_ms:5} ms {memory:5} MiB  {bench.refusal}", flush=True)
                stalls_ms.append(bench.stall_ms)
                bench.process.kill()
    return max(stalls_ms) <= GOAL_MS


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= CASES.keys():
        sys.exit(f"The cases are: {', '.join(CASES)}")
    if not anyio.run(main, sys.argv[1:] or CASES) and not IS_SMALL:
        sys.exit(f"A stream stalled for more than {GOAL_MS} ms.")
