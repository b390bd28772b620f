"""CPU over HTTP/2 beside the peers, and for a 1 KB request with each of capq's options. Needs h2load.

    python -m benchmarks.cost.features

Each figure is the median of several rounds.
"""

import json
import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.cost.replica import EVENTS
from benchmarks.cost.rig import KEY, instant_replicas, rigs
from benchmarks.routers import LLM_ROUTERS
from benchmarks.size import IS_SMALL, sized
from testbed.certificates import Authority

CHAT = {"model": "m", "messages": [{"role": "user", "content": "lorem ipsum " * 80}]}
BODY, STREAMED_BODY = json.dumps(CHAT), json.dumps(CHAT | {"stream": True}, separators=(",", ":"))
HTTP1, HTTP2, HTTP2_STREAMS = ["--h1", "-c64"], ["-c4", "-m16"], ["-c6", "-m50"]
ROUNDS, SECONDS, STREAM_SECONDS = sized(7, 1), 1, 5
ROUTERS = sized(("capq", "capq-split", *LLM_ROUTERS, "haproxy"), ("capq",))
PEERS = sized(LLM_ROUTERS, ROUTERS)
TENANT = [
    f"--set=tenants.a.{each}"
    for each in (f"keys={KEY}", "requests_per_minute=100000000", "tokens_per_minute=100000000000")
]
BUDGET = [*TENANT, "--set=tenants.a.budget.spend=1000000000", "--set=prices.m={input: 1, output: 2}"]


def in_turns(routers, load):
    """Gives each router's figure in every round, after one round that warms them up."""
    rounds = [{label: load(router) for label, router in routers.items()} for _ in range(1 + ROUNDS)]
    return {label: [each[label] for each in rounds[1:]] for label in routers}


def ratio(figures, others):
    return median(figure / other for figure, other in zip(figures, others, strict=True))


def compare_http2():
    loads = {
        "request": lambda router: router.h2load(HTTP2, BODY, SECONDS),
        "event": lambda router: router.h2load(HTTP2_STREAMS, STREAMED_BODY, STREAM_SECONDS) / EVENTS,
    }
    with rigs({name: (name, ()) for name in ROUTERS}) as routers:
        for what, load in loads.items():
            figures = in_turns(routers, load)
            for name, row in figures.items():
                over_best = max(ratio(row, figures[peer]) for peer in PEERS)
                print(f"HTTP/2 {what:8}{name:12}{median(row):6.0f} µs  {over_best:.2f}", flush=True)


def compare_options(collector, folder):
    tls = [f"--set=frontend.tls.{part}={file}" for part, file in Authority(folder).issue("capq.test").items()]
    os.environ |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_TRACES_SAMPLER": "traceidratio"}
    options = {
        "TLS": (tls, "https", ""),
        "a tenant with rates": (TENANT, "http", ""),
        "a budget and a price too": (BUDGET, "http", ""),
        "the access log": (["--access-log", folder / "access.log"], "http", ""),
        "traces of 1 in 100": (["--traces"], "http", "0.01"),
        "traces of all": (["--traces"], "http", "1"),
    }
    if IS_SMALL:
        options = {"all": ([flag for flags, *_ in options.values() for flag in flags], "https", "1")}
    for option, (flags, scheme, os.environ["OTEL_TRACES_SAMPLER_ARG"]) in options.items():
        with rigs({"with": ("capq", flags), "without": ("capq", ())}) as routers:
            routers["with"].url = routers["with"].url.replace("http", scheme)
            figures = in_turns(routers, lambda router: router.h2load(HTTP1, BODY, SECONDS))
        print(
            f"capq with {option:20}{median(figures['with']):6.0f} µs  {ratio(*figures.values()):.2f}",
            flush=True,
        )


def main():
    compare_http2()
    with instant_replicas() as replicas, tempfile.TemporaryDirectory() as folder:
        compare_options(replicas[0], Path(folder))


if __name__ == "__main__":
    main()
