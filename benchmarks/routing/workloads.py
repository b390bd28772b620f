"""The named workloads, for eight replicas."""

from capq.sim.trace import closed_loop, open_loop

# name: (how many times as fast as recorded, requests, how many times faster than real time over HTTP)
CHATS = {"chat-light": (1.0, 1500, 20), "chat": (2.0, 3000, 15), "chat-peak": (2.5, 3000, 15)}
# name: (users, turns of each, the same)
AGENTS = {"agents": (40, 30, 25), "agents-peak": (64, 30, 30)}


def named(name, requests, sessions):
    """Returns the workload and its speed."""
    if name in CHATS and requests:
        rate, count, speed = CHATS[name]
        return open_loop(requests[:count], rate), speed
    if name in AGENTS and sessions:
        users, turns, speed = AGENTS[name]
        return closed_loop(sessions, users, turns), speed
    raise SystemExit(f"{name} needs a trace of {'requests' if name in CHATS else 'whole conversations'}")
