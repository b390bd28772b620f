"""What the broker reads from each engine's own routes."""

import json

import pytest

from capq.engines.engine import EngineFacts, model_card
from capq.engines.recognition import read_engine

VLLM_METRICS = """\
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="m"} 1.0
vllm:num_requests_running{engine="1",model_name="m"} 0.0
vllm:cache_config_info{block_size="16",kv_cache_size_tokens="%s",num_gpu_blocks="100"} 1.0
"""
M = model_card("m", "vllm")
RANK = {"max_running_requests": 48, "max_total_num_tokens": 9000}
OLD_SGLANG = {"max_total_num_tokens": 9000, "internal_states": [{"effective_max_running_requests_per_dp": 7}]}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("routes", "facts"),
    [
        (
            {"/props": {"total_slots": 2, "default_generation_settings": {"n_ctx": 4096}}},
            EngineFacts("llama.cpp", capacity=2, kv_tokens=8192, context_length=4096),
        ),
        (
            {"/v1/loads?include=core": {"process_start_time": 5, "loads": [RANK, RANK]}},
            EngineFacts("sglang", capacity=96, ranks=2, kv_tokens=9000, started="5"),
        ),
        ({"/get_server_info": OLD_SGLANG}, EngineFacts("sglang", capacity=7, kv_tokens=9000)),
        ({"/metrics": VLLM_METRICS % "1234"}, EngineFacts("vllm", ranks=2, kv_tokens=1234, models=M)),
        ({"/metrics": VLLM_METRICS % "None"}, EngineFacts("vllm", ranks=2, kv_tokens=800, models=M)),
        ({"/info": {"max_concurrent_requests": 128}}, EngineFacts("tgi", capacity=128)),
        ({"/info": {"max_concurrent_requests": 512, "model_type": {}}}, EngineFacts("tei", capacity=512)),
        (
            {"/info": {"max_concurrent_requests": 9, "model_id": "m"}},
            EngineFacts("tgi", capacity=9, models=model_card("m", "tgi"), lists_models=True),
        ),
        (
            {"/props": {"role": "router", "max_instances": 2}, "/v1/models": {"data": []}},
            EngineFacts("llama.cpp", capacity=4, lists_models=True, runs_models_apart=True, most_loaded=2),
        ),
        ({"/api/version": {"version": "0.9"}}, EngineFacts("ollama", runs_models_apart=True)),
        ({"/props": {"total_slots": -1}, "/info": [], "/metrics": "<html>"}, EngineFacts()),
    ],
)
async def test_an_engine_is_told_by_what_it_answers(routes, facts):
    async def fetch(path):
        answer = routes.get(path, "")
        return (answer if isinstance(answer, str) else json.dumps(answer)).encode()

    assert await read_engine(fetch, EngineFacts(), search=True) == facts


@pytest.mark.anyio
@pytest.mark.parametrize(("engine", "is_kept"), [("tgi", True), ("vllm", False)])
async def test_what_is_known_of_a_cache_does_not_pass_to_another_engine_at_that_address(engine, is_kept):
    async def fetch(path):
        return b'{"max_concurrent_requests": 8}' if path == "/info" else b""

    known = EngineFacts(engine, caches_nothing=True, unsalted_routes=("/v1/completions",))

    facts = await read_engine(fetch, known, search=True)

    assert (facts.engine, facts.caches_nothing, bool(facts.unsalted_routes)) == ("tgi", is_kept, is_kept)
