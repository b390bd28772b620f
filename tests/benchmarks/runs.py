"""How each benchmark is run: its arguments, and a pattern for the last figures that it prints."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.outside.programs import require, require_model

ROOT = Path(__file__).parents[2]
PATIENCE_S = 100

IN_VIRTUAL_TIME = {
    "inspection": ("", r"Explain +\d"),
    "routing.batch_order": ("", r"4 replicas.* \d+ s ordered"),
    "routing.devices": ("--seconds 60", r"reasoning .*\d GPUs, p99 \d"),
    "routing.fit": ("{chats} {agents} --only {constant}", r" \d\.\d{3}\n"),
    "routing.flood": ("{agents} --plot {folder}/flood.svg", r"dynamo +\d"),
    "routing.most_load": ("{chats} {agents} --routers capq", r"agents_with_host_memory=\d"),
    "routing.overflow": ("{chats} {agents} --only chat agents-host --runs", r"95% on target: +requests +\d"),
    "routing.simulated": ("{chats} {agents} --rule sglang", r"geometric mean +\d"),
    "routing.spare": ("{chats} {agents} --priority batch", r"\d% of the idle work"),
}
OF_COST = {
    "batches": ("--lines 10", r"Longest stall of .* \d+ ms"),
    "cost.features": ("", r"capq with all +\d+ µs"),
    "cost.overhead": ("capq --rounds 1 --plot {folder}/cost.svg", r"\| Memory \| \d"),
    "cost.scale": ("", r"10 streams .*\d KB each"),
    "interfaces": ("", r"Dashboard.* \d"),
    "limits": ("head", r"head +\d+ ms +\d+ MiB +431"),
    "routing.over_http": ("{chats} chat capq --replicas 2", r"capq .*=\d"),
    "routing.slot_use": ("--seconds 0.3", r"slots busy: \d"),
}
OF_FLEETS = {
    "broker_scale": ("", r"had its answer after \d"),
    "resilience.distance": ("", r"1 ms .*\d%"),
    "resilience.outages": ("--rounds 1", r"in use again after \d"),
    "resilience.overload": ("--seconds 1", r"\d% of the peak"),
    "resilience.soak": ("--minutes 0.03", r"restart it had at most \d"),
    "routing.llama_cpp": (
        "capq --replicas 1 --people 1 --chats 1 --turns 1 --words 4",
        r"computed_tokens=\d",
    ),
    "store": ("--tenants 2 --models 1 --keys 10", r"A new key.* bytes of keys"),
}
# These take half a minute or more at any size, so they only show their help.
TOO_SLOW = {
    "cost.instructions": "starts capq under valgrind",
    "ray_serve": "starts a Ray cluster",
    "resilience.failover": "needs root, and waits for elections",
    "resilience.resuming": "generates dozens of answers on real engines",
    "resilience.templates": "starts vLLM",
    "routing.bursts": "starts vLLM",
    "routing.real_vllm": "starts vLLM",
}
# Servers that the benchmarks above start.
PARTS = {"cost.replica", "routing.fleet"}
PROGRAMS = {
    "cost.features": ["h2load"],
    "cost.overhead": ["wrk"],
    "cost.scale": ["wrk", "curl"],
    "routing.llama_cpp": ["llama-server"],
}


def assert_prints(name, arguments, pattern, **places):
    for program in PROGRAMS.get(name, ()):
        require(program)
    if name == "routing.llama_cpp":
        require_model()
    # `plain` only keeps it from compiling. If the suite runs on a build, PYTHONPATH names that.
    env = os.environ | {"CAPQ_BUILD": "plain", "CAPQ_BENCHMARK_SIZE": "small"}
    words = [word.format(**places) for word in arguments.split()]
    command = [sys.executable, "-m", f"benchmarks.{name}", *words]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE_S)
        finally:
            process.send_signal(signal.SIGINT)  # It then stops the servers that it has started.
            process.wait()
        log.seek(0)
        output = log.read()
    assert process.returncode == 0 and re.search(pattern, output), output
