"""Workloads on fleets that differ in size, speed, memory and what they report.

Placement's constants are fitted on `fitting_cases`, which use the ends of the two traces. The sweep reports
`cases`, which have other fleets, and start from the traces' beginnings.
"""

from dataclasses import replace

from benchmarks.routing.workloads import AGENTS, CHATS, HOST_TOKENS, host_tokens, named
from capq.sim.hardware import Hardware, Reports
from capq.sim.synthetic import chats
from capq.sim.trace import closed_loop, open_loop

STOCK = Hardware(reports=Reports.COUNTERS)
FITTING_REQUESTS_FROM, FITTING_SESSIONS_FROM = 3000, 112
ON_A_CPU = Hardware(30_000, 0, 2, 512, step_s=0.03, prefill_s=5e-3, attention_s=1e-7, kv_read_s=2e-6)


def scaled(times, **changes):
    costs = ("step_s", "prefill_s", "attention_s", "kv_read_s")
    return replace(STOCK, **{cost: getattr(STOCK, cost) * times for cost in costs}, **changes)


def changed(workload, **changes):
    return [[replace(turn, **changes) for turn in turns] for turns in workload]


def cases(requests, sessions):
    """Yields the name, the workload and the fleet of each case."""
    for name in (*CHATS, *AGENTS):
        yield name, named(name, requests, sessions)[0], [Hardware(host_tokens=host_tokens(name))] * 8
    yield from _chats(requests[:FITTING_REQUESTS_FROM])
    yield from _agents(sessions[:FITTING_SESSIONS_FROM])
    yield from _synthetic()


def fitting_cases(requests, sessions):
    requests, sessions = requests[FITTING_REQUESTS_FROM:], sessions[FITTING_SESSIONS_FROM:]
    yield "chat", open_loop(requests[:1500], 1.4), [STOCK] * 4
    yield "chat-crowded", open_loop(requests[1000:2500], 2.3), [scaled(0.9)] * 5
    yield "chat-host", open_loop(requests[:2000], 2), [scaled(1, host_tokens=2_700_000)] * 5
    for users, start in ((37, 0), (44, 28), (52, 56), (70, 84)):
        yield f"agents-{users}", closed_loop(sessions[start:] + sessions[:start], users, 30), [STOCK] * 4
    yield "agents-crowded", closed_loop(sessions[38:], 32, 40), [scaled(0.8, kv_tokens=350_000)] * 4
    yield "agents-no-streams", changed(closed_loop(sessions, 45, 30), streaming=False), [STOCK] * 3
    host = scaled(1.5, kv_tokens=300_000, host_tokens=1_200_000, load_s=1e-5, step_tokens=2048)
    for users in (24, 60):
        yield f"agents-host-{users}", closed_loop(sessions, users, 30), [host] * 2
    yield "synthetic", chats(300, per_second=9, seed=1), [STOCK] * 4
    sizes = {"system_prompts": 100, "system_tokens": 16_000, "opening_tokens": 300}
    yield "documents", chats(800, per_second=6, turns=1.3, seed=1, **sizes), [STOCK] * 3


def _chats(requests):
    yield "chat-4-replicas", open_loop(requests[1500:], 1.4), [STOCK] * 4
    yield "chat-24-replicas", open_loop(requests, 9), [STOCK] * 24
    fast = scaled(0.5, kv_tokens=1_500_000, step_tokens=2048)
    yield "chat-fast", open_loop(requests[1000:], 5), [fast] * 6
    mixed = [scaled(0.6)] * 3 + [scaled(1.8, kv_tokens=250_000)] * 4
    yield "chat-mixed", open_loop(requests[1000:2500], 2.4), mixed
    yield "chat-host", open_loop(requests[1000:], 2.4), [scaled(1, host_tokens=2_000_000)] * 6
    yield "chat-no-streams", changed(open_loop(requests[:1500], 2.5), streaming=False), [STOCK] * 8


def _agents(sessions):
    host = scaled(1, host_tokens=HOST_TOKENS)
    yield "agents-host-stock", closed_loop(sessions, 96, 30), [host] * 8
    silent = replace(host, reports=Reports.NOTHING)
    yield "agents-host-silent", changed(closed_loop(sessions[60:], 44, 30), session=0), [silent] * 4
    small = scaled(1.2, kv_tokens=300_000, host_tokens=750_000, load_s=6e-6)
    yield "agents-small-host", closed_loop(sessions[20:], 56, 30), [small] * 5
    yield "agents-light", closed_loop(sessions[50:], 24, 40), [STOCK] * 8
    yield "agents-no-ids", changed(closed_loop(sessions[40:], 52, 30), session=0), [STOCK] * 8
    yield "agents-80", closed_loop(sessions[30:], 80, 20), [STOCK] * 8
    slow = scaled(2, kv_tokens=250_000, reports=Reports.NOTHING)
    yield "agents-slow", closed_loop(sessions[30:], 36, 30), [slow] * 10
    yield "agents-crowded", closed_loop(sessions[50:], 40, 40), [scaled(0.6, kv_tokens=600_000)] * 3
    yield "agents-no-streams", changed(closed_loop(sessions, 64, 30), streaming=False), [STOCK] * 8


def _synthetic():
    yield "synthetic", chats(400, per_second=12), [STOCK] * 6
    sizes = {"system_prompts": 2, "system_tokens": 12_000, "opening_tokens": 500}
    yield "system-prompts", chats(400, per_second=12, **sizes), [STOCK] * 8
    sizes = {"system_prompts": 120, "system_tokens": 20_000, "opening_tokens": 200}
    yield "documents", chats(1200, per_second=14, turns=1.3, **sizes), [STOCK] * 8
    sizes["system_prompts"] = 400
    yield "many-documents", chats(2000, per_second=8, turns=1, **sizes), [STOCK] * 8
    sizes = {"system_tokens": 100, "opening_tokens": 150, "message_tokens": 50, "answer_tokens": 500}
    yield "short-chats", chats(500, per_second=15, think_s=3, **sizes), [scaled(1, max_seqs=64)] * 2
    sizes = {"system_tokens": 600, "opening_tokens": 1000, "answer_tokens": 100}
    yield "two-slots-on-cpus", chats(200, per_second=0.025, think_s=30, **sizes), [ON_A_CPU] * 4
