"""SGLang."""

from __future__ import annotations

import json
from contextlib import suppress

from capq.engines.engine import UNEXPECTED_ANSWER, Engine, EngineFacts, Fetch, RouteKind


async def _read_facts(fetch: Fetch) -> EngineFacts:
    with suppress(*UNEXPECTED_ANSWER):
        report = json.loads(await fetch("/v1/loads?include=core"))
        ranks = report["loads"]
        return EngineFacts(
            capacity=sum(int(rank["max_running_requests"]) for rank in ranks),
            ranks=len(ranks),
            kv_tokens=min(int(rank.get("max_total_num_tokens", 0)) for rank in ranks),
            started=str(report.get("process_start_time") or ""),
        )
    # Older versions have no report of loads.
    info = json.loads(await fetch("/server_info") or await fetch("/get_server_info"))
    states = info.get("internal_states", [])
    capacity = sum(state.get("effective_max_running_requests_per_dp") or 0 for state in states)
    return EngineFacts(
        capacity=int(capacity or info.get("max_running_requests") or 0),
        kv_tokens=int(info["max_total_num_tokens"]),
    )


ENGINE = Engine(
    name="sglang",
    owner="sglang",
    read_facts=_read_facts,
    probe_path="/ready",  # Its /health runs a generation, and takes a second or more.
    routes={"/generate": RouteKind.GENERATION},
    capacity_setting="--max-running-requests",
)
