"""What a workload would meet if no request ever waited for another, and the whole fleet had one cache.

It is a yardstick and no strict bound: a router can get more hits than one least-recently-used cache does.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from capq.sim.block_cache import BlockCache
from capq.sim.hardware import Hardware
from capq.sim.score import SimulatedRequest
from capq.sim.workload import Workload


def floor(workload: Workload, fleet: Sequence[Hardware]) -> list[SimulatedRequest]:
    """Runs each request alone on the fleet's fastest engine."""
    hardware, size = min(fleet, key=lambda each: each.prefill_s), fleet[0].block_tokens
    kv_memory = BlockCache(sum(each.kv_tokens for each in fleet) // size)
    host_memory = BlockCache(sum(each.host_tokens for each in fleet) // size)
    due = sorted((turns[0].delay_s, user, 0) for user, turns in enumerate(workload) if turns)
    requests: list[SimulatedRequest] = []
    while due:
        now, user, number = heapq.heappop(due)
        turn = workload[user][number]
        in_kv, in_host = (min(c.hits(turn.blocks) * size, turn.prompt - 1) for c in (kv_memory, host_memory))
        kv_memory.store(turn.blocks)
        host_memory.store(turn.blocks)
        request = SimulatedRequest(turn, len(requests), now, cached=max(in_kv, in_host))
        _time_alone(request, request.cached - in_kv, hardware)
        requests.append(request)
        if number + 1 < len(workload[user]):
            heapq.heappush(due, (request.done_at + workload[user][number + 1].delay_s, user, number + 1))
    return requests


def _time_alone(request: SimulatedRequest, loaded_tokens: int, hardware: Hardware) -> None:
    turn, new_tokens = request.turn, request.turn.prompt - request.cached
    steps_s = math.ceil(new_tokens / hardware.step_tokens) * hardware.step_s
    prefill_s = steps_s + hardware.compute_s(request.cached, new_tokens) + loaded_tokens * hardware.load_s
    token_s = hardware.step_s + hardware.kv_read_s * turn.prompt
    request.first_token_at = request.sent_at + prefill_s
    request.done_at = request.first_token_at + (turn.output - 1) * token_s
