"""vLLM. It does not tell its capacity."""

from __future__ import annotations

from prometheus_client.parser import text_string_to_metric_families

from capq.engines.engine import Engine, EngineFacts, Fetch, RouteKind

_SERIES = ("vllm:cache_config_info", "vllm:num_requests_running", "process_start_time_seconds")


async def _read_facts(fetch: Fetch) -> EngineFacts:
    lines = (await fetch("/metrics")).decode().splitlines()
    text = "".join(f"{line}\n" for line in lines if line.startswith(_SERIES))  # The rest is slow to parse.
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    caches, running, starts = ([each for each in samples if each.name == name] for name in _SERIES)
    cache = (caches or running)[0].labels
    blocks = _label(cache, "num_gpu_blocks") * _label(cache, "block_size")
    return EngineFacts(
        ranks=len({sample.labels.get("engine") for sample in running}) or 1,
        kv_tokens=_label(cache, "kv_cache_size_tokens") or blocks,
        started=str(starts[0].value) if starts else "",
    )


def _label(labels: dict[str, str], name: str) -> int:
    value = labels.get(name, "")
    return int(value) if value.isdecimal() else 0  # It may be "None".


ENGINE = Engine(
    name="vllm",
    owner="vllm",
    read_facts=_read_facts,
    routes=dict.fromkeys(["/pooling", "/v1/pooling"], RouteKind.INFERENCE),
    capacity_setting="--max-num-seqs",
)
