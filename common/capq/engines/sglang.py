"""SGLang."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from capq.engines.engine import (
    UNEXPECTED_ANSWER,
    ChatStyle,
    Continuing,
    Engine,
    EngineFacts,
    EngineLoad,
    Fetch,
    HandoverStyle,
    Post,
    Prefiller,
    RankLoad,
    SmallRequest,
    routes_of,
)
from capq.engines.prompt_cache import CacheFacts, PromptCache, is_older, since
from capq.engines.sleeping import Get, Order, Sleeping, Sleepless
from capq.protocol.messages import DECODE, PREFILL

DEFAULT_BOOTSTRAP_PORT = 8998

_LOADS = "/v1/loads?include=core"
_CHAT_STYLE = ChatStyle(
    between_systems="\n",
    keeps_empty_result=False,
    developer_label="Developer instructions:\n",
    tool_kinds=["custom"],
)
_SPLIT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/generate", "/v1/responses", "/v1/messages")

# Not /health_generate: if that is late, the server marks itself unhealthy, and then SIGTERM skips its drain.
_TEST_REQUESTS = (
    # This host is SGLang's word for a handover with nobody, so a decode replica takes the request too.
    SmallRequest(
        "/v1/completions", {"prompt": "Hi", "max_tokens": 1, "bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
    ),
    SmallRequest("/encode", {"text": "Hi"}),
)

_REPEATING: dict[str, Any] = {
    "messages": [{"role": "user", "content": "Hi"}],
    "max_tokens": 12,
    "ignore_eos": True,
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 2,
    "logit_bias": {"1000": 50},
    "frequency_penalty": -2,  # This raises the token's logit, of which a repetition penalty takes a share.
}
_LEAD_NOISE = 0.4  # With SmolLM2 in bfloat16, rounding came to 0.03, and a penalty of 1.02 to 0.9.

# Without the first it frees nothing, and without the second it wakes with random weights.
_SLEEP_FLAGS = ("--enable-memory-saver", "--enable-weights-cpu-backup")


async def _read_facts(fetch: Fetch) -> EngineFacts:
    facts = await _read_sizes(fetch)
    with suppress(*UNEXPECTED_ANSWER):
        info = json.loads(await fetch("/server_info"))
        if info["disaggregation_mode"] in (PREFILL, DECODE):
            port = int(info.get("disaggregation_bootstrap_port") or DEFAULT_BOOTSTRAP_PORT) % (1 << 16)
            return replace(facts, role=info["disaggregation_mode"], bootstrap_port=port)
    return facts


async def _read_sizes(fetch: Fetch) -> EngineFacts:
    with suppress(*UNEXPECTED_ANSWER):
        report = json.loads(await fetch(_LOADS))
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


async def _read_cache(fetch: Fetch) -> CacheFacts:
    info = json.loads(await fetch("/server_info") or await fetch("/get_server_info"))
    # Its schedulers switch the cache off themselves for a model that cannot use it.
    states = info.get("internal_states") or [info]
    is_off = info.get("disable_radix_cache") or all(each.get("disable_radix_cache") for each in states)
    return CacheFacts(info["version"], is_off=bool(is_off))


async def _read_load(fetch: Fetch) -> EngineLoad:
    ranks = json.loads(await fetch(_LOADS))["loads"]
    names = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens")
    running, waiting, used = (tuple(int(rank.get(name, 0)) for rank in ranks) for name in names)
    return EngineLoad(
        source="/v1/loads",
        running=running,
        waiting=waiting,
        kv_use=max(float(rank.get("token_usage", 0)) for rank in ranks),
        progress=sum(used),
        ranks=tuple(map(RankLoad, used, running, waiting)),
    )


def _canonical_model(name: str) -> str:
    """Takes `base:adapter` for the adapter, which is listed under its own name."""
    return name.partition(":")[2] or name


async def _tokenize(post: Post, request: dict[str, Any]) -> object:
    """Leaves `add_generation_prompt` out. With it, /tokenize does not render as a chat does."""
    question = {name: value for name, value in request.items() if name != "add_generation_prompt"}
    return (await post("/tokenize", question)).get("tokens")


async def _penalizes_output(post: Post, request: dict[str, Any]) -> bool:
    """Measures the repetition penalty that a chat takes from the model's generation_config.json.

    No route tells it. So one token is forced over and over, with the default and with no penalty, and its
    lead over the next best is compared.
    """
    if "messages" not in request or request.get("repetition_penalty") is not None:
        return False

    async def lead(**fields: object) -> float:
        answer = await post("/v1/chat/completions", _REPEATING | {"model": request.get("model")} | fields)
        steps = [each["top_logprobs"] for each in answer["choices"][0]["logprobs"]["content"][-4:]]
        return fmean(best["logprob"] - second["logprob"] for best, second in steps)

    return abs(await lead() - await lead(repetition_penalty=1)) > _LEAD_NOISE


def _prefill_fields(route: str, prefiller: Prefiller) -> dict[str, object]:
    """Names a new room for the two replicas to meet in. The room's number also tells the prefill's rank."""
    ranks = max(1, prefiller.ranks)
    return {
        "bootstrap_host": f"[{prefiller.host}]" if ":" in prefiller.host else prefiller.host,
        "bootstrap_port": prefiller.bootstrap_port or DEFAULT_BOOTSTRAP_PORT,
        "bootstrap_room": secrets.randbelow((1 << 62) // ranks) * ranks + prefiller.rank,
        # Each further prompt of a batch takes the next room, which would point to another rank.
        "disagg_prefill_dp_rank": prefiller.rank if ranks > 1 else None,
        # A stream would say 200 whatever happened.
        "stream": False,
        "stream_options": None,
    }


def _decode_fields(prefill_fields: dict[str, object], answer: bytes) -> dict[str, object]:
    return {name: value for name, value in prefill_fields.items() if name != "stream"}


async def _is_asleep(get: Get) -> None:
    """Gives None, since no route tells. Raises Sleepless unless it can sleep without harm."""
    info = json.loads(await get("/server_info"))
    if is_older(info["version"], (1, 0, 1)):  # In 0.5, a wake of one that is awake ends its scheduler.
        raise Sleepless("upgrade it to SGLang 1.0.1, since a second sleep or wake may crash an older one")
    if info.get("disaggregation_mode") in (PREFILL, DECODE):
        raise Sleepless("it was started with --disaggregation-mode")
    if lacking := [flag for flag in _SLEEP_FLAGS if info.get(flag[2:].replace("-", "_")) is not True]:
        raise Sleepless(f"start it with {' and '.join(lacking)}")


async def _is_busy(get: Get) -> bool:
    load = await _read_load(get)
    return any(load.running)  # It refuses by itself for those that wait.


async def _sleep_orders(get: Get) -> Sequence[Order]:
    return [("/release_memory_occupation", {})]


ENGINE = Engine(
    name="sglang",
    owner="sglang",
    read_facts=_read_facts,
    read_load=_read_load,
    probe_paths=("/ready", "/health"),  # Its /health runs a generation, and takes a second or more.
    test_requests=_TEST_REQUESTS,
    drains_while_unready=True,
    reviving_path="/health_generate",
    usual_slots=256,
    prompt_cache=PromptCache(
        {
            **since((0, 5, 3), "/v1/chat/completions /invocations /v1/completions /v1/responses"),
            **since((0, 5, 18), "/generate"),
            **since((1, 0, 1), "/v1/messages"),
        },
        keeps_own_hits=True,
        serves_inference=True,
        read=_read_cache,
    ),
    routes={
        **routes_of(
            generation="/generate /api/chat /api/generate",
            inference="/encode /v1/realtime /v1/decisions /v1/systemone",
            free="/parse_function_call /separate_reasoning /api/show",
            read_only="/ /ping /ready /model_info /get_model_info /v1/loads /api/tags /docs /openapi.json",
        ),
        "/invocations": "/v1/chat/completions",
    },
    api_routes="/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens"
    " /v1/embeddings /v1/rerank /v1/score /classify /v1/classify /tokenize /v1/tokenize /detokenize"
    " /v1/detokenize",
    background_routes=("/generate",),
    takes_any_name=True,
    adapter_field="lora_path",
    canonical_model=_canonical_model,
    unsafe_fields=[
        *(f"bootstrap_{name}" for name in ("host", "port", "room", "pair_key")),
        *("disagg_prefill_dp_rank", "encoder_urls", "encoder_handoff", "http_worker_ipc", "kv_hints"),
    ],
    unsafe_headers=[
        *(f"x-override-bootstrap-{name}" for name in ("host", "port", "room")),
        *("x-override-disagg-prefill-dp-rank", "x-override-priority", "x-sgl-supernode-peer"),
        "x-body-compressed",  # With it, a body could hide those fields.
    ],
    priority_sign=1,
    hides_aborts_on=("/v1/messages",),
    sends_done=True,
    continuing=Continuing(
        _tokenize, [_CHAT_STYLE], "text", completion_tokens=16, penalizes_output=_penalizes_output
    ),
    handover=HandoverStyle(_SPLIT_ROUTES, True, _prefill_fields, _decode_fields),
    sleeping=Sleeping(
        _is_asleep,
        _sleep_orders,
        ("/resume_memory_occupation", {}),
        is_busy=_is_busy,
        busy_error=b"requests are still running",
        generating_probes=("/health", "/health_generate"),
    ),
    full_errors=("The request queue is full", "503: The request queue is full"),
    length_errors=(
        "context length",
        "exceeds the maximum allowed length",
        "max_completion_tokens is too large",
    ),
)
