"""CPU for a 1 KB request over HTTP/2 beside the peers, and with each of capq's options. Needs h2load.

python -m benchmarks.cost.features
"""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.cost.rig import instant_replicas, rig
from benchmarks.routers import LLM_ROUTERS
from testbed.certificates import Authority

BODY = json.dumps({"model": "m", "messages": [{"role": "user", "content": "lorem ipsum " * 80}]})
KEY = "a-key-for-the-benchmark"
HTTP1, HTTP2 = ["--h1", "-c64"], ["-c4", "-m16"]
SECONDS = 4


def cpu_us(name, replicas, protocol, flags=(), scheme="http"):
    with rig(name, replicas, flags) as router:
        router.url = router.url.replace("http", scheme)
        load = [*protocol, "-H", f"authorization: Bearer {KEY}"]
        return router.h2load(load, BODY, 1) and router.h2load(load, BODY, SECONDS)


def compare_http2(replicas):
    figures = {
        name: cpu_us(name, replicas, HTTP2) for name in ("capq", "capq-split", *LLM_ROUTERS, "haproxy")
    }
    best = min(filter(None, map(figures.get, LLM_ROUTERS)), default=figures["haproxy"])
    for name, us in figures.items():
        print(
            f"HTTP/2, {name:12}", f"{us:6.0f} µs  {us / best:.2f}" if us else "does not speak it", flush=True
        )


def compare_options(replicas, folder):
    """Each is set beside a run without it just before, since a machine's speed drifts."""
    tls = [f"--set=frontend.tls.{part}={file}" for part, file in Authority(folder).issue("capq.test").items()]
    tenant = [
        f"--set=tenants.a.{each}"
        for each in (f"keys={KEY}", "requests_per_minute=100000000", "tokens_per_minute=100000000000")
    ]
    os.environ |= {"OTEL_EXPORTER_OTLP_ENDPOINT": replicas[0], "OTEL_TRACES_SAMPLER": "traceidratio"}
    options = {
        "TLS": (tls, "https", ""),
        "a tenant with rates": (tenant, "http", ""),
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
