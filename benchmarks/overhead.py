"""What a router costs in front of replicas that answer at once: CPU, latency and memory. Needs wrk.

    python -m benchmarks.overhead capq capq-split sglang

CPU and memory are summed over a router's processes. Compare figures only within one run, on an idle machine.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile

import httptools
import psutil
import uvloop

from benchmarks.routing.routers import NAMES, free_port, router, started
from tests.support.programs import require

EVENTS, EVENT_GAP_S = 100, 0.02
CHOICE = b'{"id":"c","object":"chat.completion%b","created":0,"model":"m","choices":[{"index":0,%b}]}'
ANSWER = CHOICE % (b"", b'"message":{"role":"assistant","content":"ok"},"finish_reason":"stop"')
EVENT = b"data: %b\n\n" % (CHOICE % (b".chunk", b'"delta":{"content":" word"},"finish_reason":null'))
MODELS = (
    b'{"object":"list","data":[{"id":"m","object":"model","owned_by":"vllm"}],'
    b'"model_path":"m","served_model_name":"m","is_generation":true}'
)

# Each request opens with one of 1,000 texts and ends with a new one, like a chat's next turn.
SCRIPT = """
local n = 0
local middle = string.rep('{"role":"user","content":"' .. string.rep("lorem ipsum ", %d) .. '"},', %d)
request = function()
  n = n + 1
  return wrk.format("POST", "/v1/chat/completions", {["Content-Type"] = "application/json"},
    '{"model":"m","stream":%s,"messages":[{"role":"user","content":"chat ' .. n %% 1000 .. '"},'
    .. middle .. '{"role":"user","content":"turn ' .. n .. '"}]}')
end
"""
SMALL, LARGE, STREAMED = SCRIPT % (80, 1, "false"), SCRIPT % (340, 16, "false"), SCRIPT % (80, 1, "true")


class InstantReplica(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # a router that tries HTTP/2 first
            self.transport.close()

    def on_body(self, data):
        self.body.append(data)

    def on_message_complete(self):
        body, self.body = b"".join(self.body), []
        if b'"stream":true' in body:
            self.begin(b"text/event-stream", b"transfer-encoding: chunked")
            self.stream(EVENTS)
        else:
            answer = ANSWER if body else MODELS
            self.begin(b"application/json", b"content-length: %d" % len(answer), answer)

    def begin(self, kind, framing, body=b""):
        self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n%b" % (kind, framing, body))

    def stream(self, left):
        if self.transport.is_closing():
            return
        if left:
            self.transport.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))
            asyncio.get_running_loop().call_later(EVENT_GAP_S, self.stream, left - 1)
        else:
            self.transport.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


async def serve(ports):
    for port in ports:
        await asyncio.get_running_loop().create_server(InstantReplica, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


def load(url, processes, script, clients, seconds):
    """Returns the microseconds of CPU for each request, and the median latency."""

    def cpu_s():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script)
        file.flush()
        flags = ["-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "30s", "--latency", "-s", file.name]
        before = cpu_s()
        report = subprocess.check_output([require("wrk"), *flags, url], text=True)
        used_s = cpu_s() - before
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"Requests failed:\n{report}")
    median, unit = re.search(r"50%\s+([\d.]+)(\w+)", report).groups()
    requests = int(re.search(r"(\d+) requests in", report)[1])
    return used_s * 1e6 / requests, float(median) * {"us": 1, "ms": 1e3, "s": 1e6}[unit]


def measure(name):
    ports, me = [free_port(), free_port()], psutil.Process()
    with started([sys.executable, "-m", "benchmarks.overhead", "--serve", *ports], ports[-1]):
        replicas = me.children()
        with router(name, [f"http://127.0.0.1:{port}" for port in ports], 1000) as (url,):
            processes = [each for each in me.children(recursive=True) if each not in replicas]
            load(url, processes, SMALL, 64, 1)
            return {
                "cpu_us_1kb": load(url, processes, SMALL, 64, 4)[0],
                "p50_us_alone": load(url, processes, SMALL, 1, 2)[1],
                "cpu_us_per_event": load(url, processes, STREAMED, 300, 7)[0] / EVENTS,
                "cpu_us_64kb": load(url, processes, LARGE, 64, 4)[0],
                "rss_mb": sum(process.memory_info().rss for process in processes) / 2**20,
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routers", nargs="*", metavar="ROUTER", help=", ".join(NAMES))
    parser.add_argument("--serve", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        uvloop.run(serve(args.serve))
    for name in args.routers:
        print(f"{name:18}", *(f"{key}={value:.1f}" for key, value in measure(name).items()), flush=True)


if __name__ == "__main__":
    main()
