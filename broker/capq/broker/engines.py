"""Asks a replica what it is: its engine, models, capacity and cache size.

Deployed engines are often old, so every route and field is optional.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from capq.broker.core.ledger import EngineFacts

MOST_MODELS = 10_000
MOST_CAPACITY = 10_000_000
MOST_RANKS = 1024

Fetch = Callable[[str], Awaitable[bytes]]
"""The body at a path; empty unless the status is 200."""

_OWNERS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp", "library": "ollama"}
_VLLM_SERIES = ("vllm:cache_config_info", "vllm:num_requests_running", "process_start_time_seconds")
_UNEXPECTED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def probe_path(engine: str) -> str:
    return "/ready" if engine == "sglang" else "/health"  # SGLang's /health runs a generation


def parse_models(body: bytes) -> dict[str, str]:
    with suppress(*_UNEXPECTED):
        cards = json.loads(body, parse_constant=lambda _: None)["data"][:MOST_MODELS]
        named = [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]
        return {card["id"]: json.dumps(card) for card in named if card["id"].isprintable()}
    return {}


def engine_of(models: dict[str, str]) -> str:
    owners = (json.loads(card).get("owned_by") for card in models.values())
    return next((_OWNERS[owner] for owner in owners if isinstance(owner, str) and owner in _OWNERS), "")


async def read_engine(fetch: Fetch, known: EngineFacts, *, search: bool) -> EngineFacts:
    """Asks the way of the known engine. With `search`, tries the others' ways if that tells nothing."""
    engines = sorted(_READERS, key=lambda engine: engine != known.engine)
    for engine in engines:
        if engine == known.engine or search:
            with suppress(*_UNEXPECTED):
                facts = await _READERS[engine](fetch)
                if 0 <= facts.capacity <= MOST_CAPACITY and 1 <= facts.ranks <= MOST_RANKS:
                    return replace(
                        facts, engine=engine, models=known.models, kv_tokens=max(0, facts.kv_tokens)
                    )
    return known


async def _llama_cpp(fetch: Fetch) -> EngineFacts:
    props = json.loads(await fetch("/props"))
    slots = int(props["total_slots"])
    context = int(props.get("default_generation_settings", {}).get("n_ctx", 0))
    return EngineFacts(capacity=slots, kv_tokens=slots * context)


async def _sglang(fetch: Fetch) -> EngineFacts:
    with suppress(*_UNEXPECTED):
        report = json.loads(await fetch("/v1/loads?include=core"))
        ranks = report["loads"]
        return EngineFacts(
            capacity=sum(int(rank["max_running_requests"]) for rank in ranks),
            ranks=len(ranks),
            kv_tokens=min(int(rank.get("max_total_num_tokens", 0)) for rank in ranks),
            started=str(report.get("process_start_time") or ""),
        )
    info = json.loads(await fetch("/server_info") or await fetch("/get_server_info"))
    each = [
        state.get("effective_max_running_requests_per_dp") or 0 for state in info.get("internal_states", [])
    ]
    capacity = sum(each) or info.get("max_running_requests") or 0
    return EngineFacts(capacity=int(capacity), kv_tokens=int(info["max_total_num_tokens"]))


async def _vllm(fetch: Fetch) -> EngineFacts:
    """vLLM does not tell its capacity."""
    lines = (await fetch("/metrics")).decode().splitlines()
    # The rest is slow to parse.
    text = "".join(f"{line}\n" for line in lines if line.startswith(_VLLM_SERIES))
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    caches, running, starts = ([s for s in samples if s.name == name] for name in _VLLM_SERIES)
    cache = (caches or running)[0].labels
    blocks = _label(cache, "num_gpu_blocks") * _label(cache, "block_size")
    return EngineFacts(
        ranks=len({sample.labels.get("engine") for sample in running}) or 1,
        kv_tokens=_label(cache, "kv_cache_size_tokens") or blocks,
        started=str(starts[0].value) if starts else "",
    )


async def _tgi(fetch: Fetch) -> EngineFacts:
    return EngineFacts(capacity=int(json.loads(await fetch("/info"))["max_concurrent_requests"]))


async def _ollama(fetch: Fetch) -> EngineFacts:
    """It tells nothing of its capacity, and queues what it cannot run."""
    if not isinstance(json.loads(await fetch("/api/version"))["version"], str):
        raise TypeError
    return EngineFacts()


def _label(labels: dict[str, Any], name: str) -> int:
    value = labels.get(name, "")
    return int(value) if value.isdecimal() else 0  # it may be "None"


_READERS: dict[str, Callable[[Fetch], Awaitable[EngineFacts]]] = {
    "llama.cpp": _llama_cpp,
    "sglang": _sglang,
    "tgi": _tgi,
    "ollama": _ollama,
    "vllm": _vllm,
}
