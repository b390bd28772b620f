"""CPU over HTTP/2 beside the peers, and for a 1 KB request with each of capq's options. Needs h2load.

python -m benchmarks.cost.features
"""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.cost.replica import EVENTS
from benchmarks.cost.rig import KEY, instant_replicas, rig
from benchmarks.routers import LLM_ROUTERS
from testbed.certificates import Authority

CHAT = {"model": "m", "messages": [{"role": "user", "content": "lorem ipsum " * 80}]}
BODY, STREAMED_BODY = json.dumps(CHAT), json.dumps(CHAT | {"stream": True}, separators=(",", ":"))
HTTP1, HTTP2, HTTP2_STREAMS = ["--h1", "-c64"], ["-c4", "-m16"], ["-c6", "-m50"]
SECONDS, STREAM_SECONDS = 4, 7
TENANT = [
    f"--set=tenants.a.{each}"
    for each in (f"keys={KEY}", "requests_per_minute=100000000", "tokens_per_minute=100000000000")
]


def cpu_us(name, replicas, protocol, flags=(), scheme="http"):
    with rig(name, replicas, flags) as router:
        router.url = router.url.replace("http", scheme)
        return router.h2load(protocol, BODY, 1) and router.h2load(protocol, BODY, SECONDS)


def http2_cpu_us(name, replicas):
    """Returns the CPU for a request and for a streamed event; None if the router does not speak HTTP/2."""
    with rig(name, replicas) as router:
        if not router.h2load(HTTP2, BODY, 1):
            return None
        stream_us = router.h2load(HTTP2_STREAMS, STREAMED_BODY, STREAM_SECONDS)
        return router.h2load(HTTP2, BODY, SECONDS), stream_us / EVENTS


def compare_http2(replicas):
    figures = {name: http2_cpu_us(name, replicas) for name in ("capq", "capq-split", *LLM_ROUTERS, "haproxy")}
    peers = [figures[name] for name in LLM_ROUTERS if figures[name]] or [figures["haproxy"]]
    best = [min(column) for column in zip(*peers, strict=True)]
    for name, row in figures.items():
        cells = [
            f"{what} {us:5.0f} µs, {us / least:.2f}"
            for what, us, least in zip(("request", "event"), row or (), best, strict=False)
        ]
        print(f"HTTP/2, {name:12}", "; ".join(cells) or "does not speak it", flush=True)


def compare_options(replicas, folder):
    """Each is set beside a run without it just before, since a machine's speed drifts."""
    tls = [f"--set=frontend.tls.{part}={file}" for part, file in Authority(folder).issue("capq.test").items()]
    os.environ |= {"OTEL_EXPORTER_OTLP_ENDPOINT": replicas[0], "OTEL_TRACES_SAMPLER": "traceidratio"}
    options = {
        "TLS": (tls, "https", ""),
        "a tenant with rates": (TENANT, "http", ""),
        "the access log": (["--access-log", folder / "access.log"], "http", ""),
        "traces of 1 in 100": (["--traces"], "http", "0.01"),
        "traces of all": (["--traces"], "http", "1"),
    }
    for option, (flags, scheme, os.environ["OTEL_TRACES_SAMPLER_ARG"]) in options.items():
        plain, us = cpu_us("capq", replicas, HTTP1), cpu_us("capq", replicas, HTTP1, flags, scheme)
        print(f"capq with {option:20} {us:6.0f} µs  {us / plain:.2f} of {plain:.0f} µs without", flush=True)


def main():
    with instant_replicas() as replicas, tempfile.TemporaryDirectory() as folder:
        compare_http2(replicas)
        compare_options(replicas, Path(folder))


if __name__ == "__main__":
    main()
