"""vLLM 0.32.0."""

import asyncio
import contextlib

from aiohttp import web

from testbed.engines import apis
from testbed.engines.base import Metrics, MockEngine, Refusal
from testbed.engines.device import Sleeper
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES

VERSION = "0.32.0"
BUSY = (
    "The engine is currently busy and cannot accept new requests. "
    "Please try again later or on a different instance."
)
_DEAD = (
    500,
    "EngineCore encountered an issue. See stack trace (above) for the root cause.",
    "InternalServerError",
)


class _Choices:
    def step_frames(self, step):
        """The last token and the finish reason share a chunk. An abort before the first has none."""
        if not self.job.generated[step.index]:
            return []
        return [self.chunk(step.index, step.text, step.finish_reason)]

    def whole(self):
        whole = super().whole()
        whole["usage"].setdefault("prompt_tokens_details", None)
        return whole


class _Chat(_Choices, apis.Chat):
    pass


class _Completions(_Choices, apis.Completions):
    pass


class _Messages(apis.Messages):
    def whole(self):
        whole = super().whole()
        if self.job.finish_reason == "abort":
            del whole["stop_reason"]
        return whole


class _Responses(apis.Responses):
    @property
    def status(self):
        """Either way the last event is response.completed. An aborted answer looks like a finished one."""
        return "incomplete" if self.job.finish_reason == "length" else "completed"

    @property
    def cached_tokens(self):
        return self.job.cached_tokens


class MockVllm(Sleeper, MockEngine):
    """`slots` is --max-num-seqs, `ranks` --data-parallel-size and `max_queued` --max-num-queued-reqs.

    `first_rank` is --data-parallel-start-rank. `frontend` is "python", or "rust", which follows its source.
    `api_key` is --api-key, and `reports_cache` --enable-prompt-tokens-details. A test may set `preemptions`,
    `deferred` and `kv_usage`, which the mock never provokes by itself; each rank reports them.
    `sleep_mode` is --enable-sleep-mode.
    """

    block_tokens = 128
    answers_early = True

    def __init__(
        self,
        *,
        slots=4,
        kv_tokens=23296,
        max_queued=None,
        reports_cache=False,
        dev_mode=True,
        sleep_mode=True,
        api_key=None,
        first_rank=0,
        frontend="python",
        **settings,
    ):
        super().__init__(slots=slots, **settings)
        self.kv_tokens, self.max_queued, self.reports_cache = kv_tokens, max_queued, reports_cache
        self.api_key, self.first_rank, self._is_rust = api_key, first_rank, frontend == "rust"
        self.sleep_mode = sleep_mode
        self.apis = {CHAT: _Chat, COMPLETIONS: _Completions, RESPONSES: _Responses, MESSAGES: _Messages}
        self.routes = {
            **self._tokenizer_routes("prompt"),
            "GET /health": lambda _: web.Response(status=503 if self._dead else 200),
            "GET /version": lambda _: {"version": VERSION},
            "GET /v1/models": self._models,
            "GET /metrics": self._metrics,
            "GET /load": lambda _: {"server_load": 0},
            "GET /kv_event_sources": lambda _: {},
        }
        if self._is_rust:
            self.routes["GET /version"] = lambda _: {"version": VERSION, "rust_frontend_version": "0.1.0"}
        else:
            self.routes["GET /docs"] = lambda _: web.Response(text='<div id="swagger-ui">')
            self.routes[f"POST {MESSAGES}/count_tokens"] = lambda _: {"input_tokens": 1}
        if dev_mode:
            self.routes |= {
                "GET /server_info": self._server_info,
                "GET /is_paused": lambda _: {"is_paused": self._paused},
                "GET /is_sleeping": lambda _: self._in_turn(lambda: {"is_sleeping": self._paused}),
                "POST /pause": lambda job: self.pause(job.query.get("mode", "abort")) or {"status": "paused"},
                "POST /resume": lambda _: self.resume() or {"status": "resumed"},
                "POST /sleep": lambda job: asyncio.shield(self._sleep_as_told(job)),
                "POST /wake_up": self._wake_as_told,
                "POST /reset_prefix_cache": lambda _: self.forget_prefixes() or {"success": True},
            }

    def drain(self):
        """SIGTERM with --shutdown-timeout: /health stays 200, open answers finish, and new ones get 500."""
        self._draining = True

    def crash(self):
        """EngineCore dies: open answers end with an error, and /health is 503 until the server exits."""
        self._dead = True
        self.fail(*_DEAD)

    def pause(self, mode="keep"):
        """New requests hang, /health stays 200, and only /is_paused and /is_sleeping tell."""
        self._paused = True
        if mode == "abort":
            self.abort()
        self.stall()

    def resume(self):
        self._paused = False
        super().resume()

    def sleep(self):
        """Like a pause that aborts, but it also shows in /metrics."""
        self._asleep, self.holds_memory = True, not self.sleep_mode
        self.pause("abort")
        self.forget_prefixes()

    def wake_up(self):
        self._asleep, self.holds_memory = False, True
        self.resume()

    async def _sleep_as_told(self, job):
        while job.query.get("mode") == "wait" and self.running and not self._paused:
            await asyncio.sleep(0.01)
        await self._fall_asleep(self.sleep)
        return {"status": "sleeping", "level": 1}

    async def _wake_as_told(self, _):
        await self._wake(self.wake_up)
        return {"status": "awake", "tags": None}

    def _boot(self):
        super()._boot()
        self._draining = self._dead = self._asleep = False
        self._stored = {}
        self._rejections = self.preemptions = self.deferred = 0
        self.kv_usage = None

    def _route(self, job):
        is_guarded = self.api_key and job.path.startswith("/v1")
        if is_guarded and job.headers.get("authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if job.method == "GET" and job.path.startswith(f"{RESPONSES}/"):
            return self._stored_response(job.path.split("/")[3])
        return super()._route(job)

    def _stored_response(self, name):
        if name not in self._stored:
            message = f"Response with id '{name}' not found."
            raise Refusal(404, message, "invalid_request_error", param="response_id")
        return self._stored[name]

    def _answered(self, api, request):
        if isinstance(api, _Responses) and api.job.generated and api.job.json.get("store", True):
            self._stored[api.id] = api.whole()

    def _check(self, job, api):
        if api.prompt_field not in job.json:
            raise self._malformed(f"body.{api.prompt_field} is missing")
        job.model = job.model or self.models[0]
        if job.model not in self.models:
            message = f"The model `{job.model}` does not exist. Valid aliases: {', '.join(self.models)}."
            raise Refusal(404, message, "NotFoundError", param="model")
        if self._dead:
            raise Refusal(*_DEAD)
        if self._draining:
            raise Refusal(500, "cannot schedule new futures after shutdown", "InternalServerError")
        if previous := job.json.get("previous_response_id"):
            self._stored_response(previous)
        self._check_lengths(job, *api.token_limit())
        if job.choices > 1 and job.json.get("temperature") == 0:
            raise Refusal(400, f"n must be 1 when using greedy sampling, got {job.choices}.")
        with contextlib.suppress(KeyError, ValueError):
            job.rank = int(job.headers["x-data-parallel-rank"]) - self.first_rank * self._is_rust
        if job.rank is not None and job.rank not in self.ranks:
            message = f"data_parallel_rank {job.rank} is out of range [0, {len(self.ranks)})."
            job.rank = None
            raise Refusal(400, message, late=True)
        if self.max_queued is not None and len(self._sequences) + job.choices > self.max_queued:
            self._rejections += 1
            raise Refusal(503, BUSY, "Service Unavailable", late=True)

    def _check_lengths(self, job, name, limit):
        """A limit that fits the context, but not beside this prompt, is lowered without a word."""
        context = self.context_tokens
        if limit and limit > context:
            message = f"{name}={limit} cannot be greater than max_model_len={context}. "
            message += f"Please request fewer output tokens. (parameter={name}, value={limit})"
            raise Refusal(400, message, param=name)
        if job.prompt_tokens > context:
            message = (
                f"This model's maximum context length is {context} tokens. However, your prompt contains at "
                f"least {context + 1} input tokens, which exceeds this limit even without any output tokens. "
                f"Please reduce the length of the input prompt. (parameter=input_tokens, value={context + 1})"
            )
            raise Refusal(400, message, param="input_tokens")

    def _malformed(self, problem):
        return Refusal(400, f"1 validation error:\n  {problem}", "Bad Request", param="body")

    def _error(self, path, refusal):
        error = {"message": refusal.message, "type": refusal.kind or "BadRequestError"}
        if path == MESSAGES and refusal.kind != "Bad Request":
            return {"type": "error", "error": error}
        return {"error": error | {"param": refusal.details.get("param"), "code": refusal.status}}

    def _models(self, _):
        owner = "vllm-frontend-rs" if self._is_rust else "vllm"
        card = {"object": "model", "created": int(self.started_at), "owned_by": owner, "parent": None}
        card |= {"root": self.models[0], "max_model_len": self.context_tokens, "permission": []}
        return {"object": "list", "data": [{"id": model} | card for model in self.models]}

    def _server_info(self, job):
        config = {
            "model_config": {"max_model_len": self.context_tokens, "enable_sleep_mode": self.sleep_mode},
            "device_config": {"device_type": "cuda"},
            "scheduler_config": {"max_num_seqs": self.slots},
            "parallel_config": {"data_parallel_size": len(self.ranks)},
        }
        as_json = job.query.get("config_format") == "json"
        return {"vllm_config": config if as_json else str(config), "vllm_env": {}, "system_env": {}}

    def _metrics(self, _):
        page = Metrics()
        # Data-parallel ranks come with several API servers, and those export nothing about a process.
        if len(self.ranks) == 1:
            page.add("process_start_time_seconds", self.started_at)
        for reason, count in (("max_num_queued_reqs", self._rejections), ("max_num_queued_tokens", 0)):
            page.add(
                "vllm:admission_rejections_total", float(count), model_name=self.models[0], reason=reason
            )
        for number, rank in enumerate(self.ranks.values(), self.first_rank):
            for name, value, labels in self._series(rank):
                page.add(f"vllm:{name}", float(value), engine=number, model_name=self.models[0], **labels)
            page.add("vllm:cache_config_info", 1.0, engine=number, **self._cache_config())
        return page.response()

    def _series(self, rank):
        kv_usage = min(1, rank.used_tokens / self.kv_tokens) if self.kv_usage is None else self.kv_usage
        for name, value in {
            "num_requests_running": len(rank.running),
            "num_requests_waiting": len(rank.waiting) + self.deferred,
            "kv_cache_usage_perc": kv_usage,
            "num_preemptions_total": self.preemptions,
            "prefix_cache_queries_total": rank.prompt_tokens,
            "prefix_cache_hits_total": rank.cached_tokens,
            "external_prefix_cache_queries_total": 0,
            "external_prefix_cache_hits_total": 0,
            "prompt_tokens_total": rank.prompt_tokens,
            "prompt_tokens_cached_total": rank.cached_tokens,
            "generation_tokens_total": rank.generated_tokens,
        }.items():
            yield name, value, {}
        for reason, count in (("capacity", len(rank.waiting)), ("deferred", self.deferred)):
            yield "num_requests_waiting_by_reason", count, {"reason": reason}
        for state, is_so in (
            ("awake", not self._asleep),
            ("weights_offloaded", self._asleep),
            ("discard_all", 0),
        ):
            yield "engine_sleep_state", is_so, {"sleep_state": state}
        for source, tokens in (
            ("local_compute", rank.prompt_tokens - rank.cached_tokens),
            ("local_cache_hit", rank.cached_tokens),
            ("external_kv_transfer", 0),
        ):
            yield "prompt_tokens_by_source_total", tokens, {"source": source}
        reasons = [sequence.job.finish_reason for sequence in rank.finished]
        for reason in ("stop", "length", "abort", "error", "repetition"):
            yield "request_success_total", reasons.count(reason), {"finished_reason": reason}

    def _cache_config(self):
        """The size in tokens is that of one rank, but the blocks are those of all."""
        return {
            "block_size": self.block_tokens,
            "cache_dtype": "auto",
            "enable_prefix_caching": True,
            "kv_cache_max_concurrency": self.kv_tokens / self.context_tokens,
            "kv_cache_size_tokens": self.kv_tokens,
            "num_cpu_blocks": None,
            "num_gpu_blocks": self.kv_tokens // self.block_tokens * len(self.ranks),
            "sliding_window": None,
        }
