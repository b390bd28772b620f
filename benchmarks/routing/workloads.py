"""The named workloads, for eight replicas, and the words of prompts."""

from capq.sim.trace import closed_loop, open_loop

HOST_TOKENS = 1_800_000
# name: (how many times as fast as recorded, requests, how many times faster than real time over HTTP)
CHATS = {"chat-light": (2.0, 2000, 12), "chat": (3.0, 3000, 10), "chat-peak": (3.5, 3000, 10)}
# name: (users, turns of each, the same)
AGENTS = {
    "agents": (48, 30, 20),
    "agents-peak": (64, 30, 25),
    "agents-flood": (96, 30, 25),
    "agents-host": (96, 30, 15),
}
# What the prompts for real engines are made of.
WORDS = ["river", "stone", "market", "winter", "engine", "letter", "garden", "silver", "doctor", "window"]


def named(name, requests, sessions):
    """Returns the workload and its speed."""
    if name in CHATS and requests:
        rate, count, speed = CHATS[name]
        return open_loop(requests[:count], rate), speed
    if name in AGENTS and sessions:
        users, turns, speed = AGENTS[name]
        return closed_loop(sessions, users, turns), speed
    raise SystemExit(f"{name} needs a trace of {'requests' if name in CHATS else 'whole conversations'}")


def host_tokens(name):
    """Gives the host memory of each engine that a workload runs on."""
    return HOST_TOKENS if name.endswith("-host") else 0
