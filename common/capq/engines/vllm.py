"""vLLM. It does not tell its capacity, and its /health stays 200 while it drains, sleeps or hangs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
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
    model_card,
    routes_of,
)
from capq.engines.prometheus import Metrics
from capq.engines.prompt_cache import CacheFacts, PromptCache, is_older, since
from capq.engines.sleeping import BadStatus, Get, Order, Sleeping, Sleepless

_RUNNING = "vllm:num_requests_running"
_ONE_TOKEN: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"max_tokens": 1, "max_completion_tokens": 1},
    "/v1/completions": {"max_tokens": 1},
    "/v1/messages": {"max_tokens": 1},
    "/v1/responses": {"max_output_tokens": 1, "store": False},
}
# There is no call to free a prompt's blocks, but a decode replica frees those of a request that it rejects.
_DISCARD = SmallRequest("/v1/completions", {"model": "capq-discards-this-prompt", "prompt": "."})


async def _read_facts(fetch: Fetch) -> EngineFacts:
    metrics = Metrics(await fetch("/metrics"))
    running = metrics.samples(_RUNNING)
    cache = (metrics.samples("vllm:cache_config_info") or running)[0].labels
    numbers = {_label(sample.labels, "engine") for sample in running}
    ranks = len(numbers) or 1
    blocks = _label(cache, "num_gpu_blocks") // ranks  # It counts those of all ranks.
    return EngineFacts(
        ranks=ranks,
        first_rank=await _first_rank(fetch, min(numbers)) if ranks > 1 and min(numbers) else 0,
        # The metrics need no key, though /v1/models may. They leave out its other names and its adapters.
        models=model_card(running[0].labels.get("model_name", ""), "vllm") if running else {},
        kv_tokens=_label(cache, "kv_cache_size_tokens") or blocks * _label(cache, "block_size"),
        started="".join(map(str, metrics.values("process_start_time_seconds"))),
    )


async def _first_rank(fetch: Fetch, in_metrics: int) -> int | None:
    """Finds how a later node of a data-parallel server wants its ranks named, if its frontend shows that.

    The metrics number the ranks over all nodes, and so does the Rust frontend. The Python one starts at 0.
    """
    if b"rust_frontend_version" in await fetch("/version") or b"frontend-rs" in await fetch("/v1/models"):
        return in_metrics
    return 0 if b"swagger" in await fetch("/docs") else None


def _label(labels: dict[str, str], name: str) -> int:
    value = labels.get(name, "")
    return int(value) if value.isdecimal() else 0  # It may be "None".


async def _read_cache(fetch: Fetch) -> CacheFacts:
    version, metrics = json.loads(await fetch("/version"))["version"], Metrics(await fetch("/metrics"))
    configs = metrics.samples("vllm:cache_config_info")
    return CacheFacts(
        version,
        is_off=any(each.labels.get("enable_prefix_caching") == "False" for each in configs),
        # The V0 engine, which was dropped in 0.11, rejects a salt. Only V1 numbers its engines.
        refuses_salt=version.startswith(("0.9.", "0.10."))
        and any("engine" not in each.labels for each in metrics.samples(_RUNNING)),
    )


async def _read_load(fetch: Fetch) -> EngineLoad:
    metrics = Metrics(await fetch("/metrics"))
    if not (running := metrics.counts(_RUNNING)):
        raise LookupError
    by_reason = "vllm:num_requests_waiting_by_reason"
    kv_uses = metrics.values("vllm:kv_cache_usage_perc") or metrics.values("vllm:gpu_cache_usage_perc")
    output = metrics.total("vllm:generation_tokens_total")
    awake = metrics.counts("vllm:engine_sleep_state", sleep_state="awake")
    return EngineLoad(
        source="/metrics",
        running=running,
        waiting=metrics.counts(by_reason, reason="capacity") or metrics.counts("vllm:num_requests_waiting"),
        deferred=metrics.total(by_reason, reason="deferred") or 0,
        kv_use=max(kv_uses, default=None),
        preemptions=metrics.total("vllm:num_preemptions_total"),
        progress=None if output is None else output + (metrics.total("vllm:prompt_tokens_total") or 0),
        ranks=_read_ranks(metrics) if len(running) > 1 and output is not None else (),
        prompt_tokens=metrics.total("vllm:prefix_cache_queries_total"),
        cached_tokens=metrics.total("vllm:prefix_cache_hits_total") or 0,
        offloaded_tokens=metrics.total("vllm:external_prefix_cache_hits_total") or 0,
        is_asleep=0 in awake if awake else None,
    )


def _read_ranks(metrics: Metrics) -> tuple[RankLoad, ...]:
    """Reads each rank's load by its label, since a page need not have the ranks in order."""

    def by_rank(*names: str) -> dict[int, float]:
        sums: dict[int, float] = defaultdict(float)
        for sample in (each for name in names for each in metrics.samples(f"vllm:{name}")):
            sums[_label(sample.labels, "engine")] += sample.value
        return sums

    progress, kv_use = (
        by_rank("generation_tokens_total", "prompt_tokens_total"),
        by_rank("kv_cache_usage_perc"),
    )
    running, waiting = by_rank("num_requests_running"), by_rank("num_requests_waiting")
    return tuple(
        RankLoad(int(progress[rank]), int(running[rank]), int(waiting[rank]), kv_use[rank])
        for rank in sorted(running)
    )


async def _tokenize(post: Post, request: dict[str, Any]) -> object:
    """Tells the template of the effort as a chat does, since /tokenize has no field for it."""
    if effort := request.get("reasoning_effort"):
        given = request.get("chat_template_kwargs") or {}
        arguments = {"enable_thinking": effort != "none", **given, "reasoning_effort": effort}
        request = request | {"chat_template_kwargs": arguments}
    return (await post("/tokenize", request)).get("tokens")


def _prefill_fields(route: str, prefiller: Prefiller) -> dict[str, object]:
    """Asks NIXL's connector to keep the prompt's blocks. Only an unstreamed answer says where they are."""
    unknown = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    transfer = {"do_remote_decode": True, "do_remote_prefill": False, **unknown}
    dropped = dict.fromkeys(["stream_options", "min_tokens"])
    return {**_ONE_TOKEN[route], **dropped, "stream": False, "kv_transfer_params": transfer}


def _decode_fields(prefill_fields: dict[str, object], answer: bytes) -> dict[str, object]:
    transfer = json.loads(answer)["kv_transfer_params"]
    return {"kv_transfer_params": transfer} if transfer else {}


async def _is_asleep(get: Get) -> bool:
    try:
        return bool(json.loads(await get("/is_sleeping"))["is_sleeping"])
    except BadStatus as error:
        if error.status == 404:
            raise Sleepless("start it with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode") from None
        raise


async def _check_sleep_mode(get: Get) -> None:
    """Raises Sleepless if it lacks the flag, without which it says that it sleeps and frees nothing.

    A build for CPUs cannot have the flag.
    """
    with suppress(BadStatus, *UNEXPECTED_ANSWER):
        config = json.loads(await get("/server_info?config_format=json"))["vllm_config"]
        if (
            not config["model_config"]["enable_sleep_mode"]
            and config["device_config"]["device_type"] != "cpu"
        ):
            raise Sleepless("start it with --enable-sleep-mode")


async def _would_abort(get: Get) -> bool:
    """Finds the running requests of an old version, which may ignore `mode=wait`."""
    with suppress(BadStatus, *UNEXPECTED_ANSWER):
        if is_older(json.loads(await get("/version"))["version"], (0, 32, 0)) and not await _is_asleep(get):
            return any((await _read_load(get)).running)
    return False


async def _sleep_orders(get: Get) -> Sequence[Order]:
    return [("/sleep?level=1&mode=wait", {})]


ENGINE = Engine(
    name="vllm",
    owner="vllm",
    read_facts=_read_facts,
    read_load=_read_load,
    probe_paths=("/health",),
    test_requests=(
        SmallRequest("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        SmallRequest("/pooling", {"input": "Hi"}),
        SmallRequest("/health_generate"),  # Versions from 0.36 have it.
    ),
    usual_slots=256,
    prompt_cache=PromptCache(
        {
            **since((0, 9, 0), "/v1/chat/completions /invocations"),
            **since((0, 10, 0), "/v1/completions"),
            **since((0, 10, 2), "/v1/responses"),
            **since((0, 18, 0), "/v1/embeddings /classify"),
            **since(
                (0, 20, 0), "/inference/v1/generate /pooling /score /v1/score /rerank /v1/rerank /v2/rerank"
            ),
            **since((0, 27, 0), "/v1/messages"),
            **since((0, 32, 0), "/v1/chat/completions/batch /generative_scoring /v1/systemone /v1/decisions"),
        },
        keeps_own_hits=True,
        serves_inference=True,
        read=_read_cache,
    ),
    routes={
        **routes_of(
            generation="/inference/v1/generate /cohere/v2/chat",
            inference="/pooling /v1/realtime /generative_scoring /v1/systemone /v1/decisions",
            free="/v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render"
            " /cohere/v2/chat/render /v1/chat/completions/derender /v1/completions/derender",
            read_only="/version /ping /load /tokenizer_info /docs /redoc /openapi.json",
        ),
        **dict.fromkeys(["/v1/chat/completions/batch", "/invocations"], "/v1/chat/completions"),
    },
    api_routes="/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens"
    " /v1/embeddings /v2/embed /rerank /v1/rerank /v2/rerank /score /v1/score /classify"
    " /tokenize /detokenize",
    adapter_headers={"/invocations": b"x-amzn-sagemaker-adapter-identifier"},
    unsafe_fields=[
        f"{parent}{kind}_transfer_params"
        for parent in ("", "vllm_xargs.", "sampling_params.extra_args.")
        for kind in ("kv", "ec")
    ],
    sends_done=True,
    continuing=Continuing(
        _tokenize,
        [ChatStyle(drops_billing=True, hoists_system=each) for each in (False, True)],
        "prompt",
        lasting_fields=("repetition_penalty", "thinking_token_budget"),
        completion_tokens=16,
    ),
    handover=HandoverStyle(list(_ONE_TOKEN), False, _prefill_fields, _decode_fields, _DISCARD),
    sleeping=Sleeping(_is_asleep, _sleep_orders, ("/wake_up", {}), _check_sleep_mode, _would_abort),
    leaving_errors=("cannot schedule new futures after",),
    dying_errors=("EngineCore encountered an issue",),
    length_errors=("maximum context length", "max_model_len", "maximum model length", "is too large"),
    abandons_requests=True,
)
