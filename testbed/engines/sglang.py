"""SGLang 1.0.1. Several ranks, and the dying of a process, follow its source alone."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime

from aiohttp import web

from testbed.canned import typed
from testbed.engines import apis
from testbed.engines.base import Metrics, MockEngine, Refusal
from testbed.engines.device import Sleeper
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES

VERSION = "1.0.1"
# A prompt must leave this many tokens of the context free.
MARGIN_TOKENS = 6
QUEUE_FULL = "The request queue is full."


class _Completions(apis.Completions):
    def step(self, step):
        return [self.chunk(step.index, step.text, step.finish_reason)]


class _Messages(apis.Messages):
    _held = ""

    def step(self, step):
        """The token that ends an answer has no event of its own, so the last two words come as one."""
        if self.job.finish_reason == "stop" and self.tokens == self.job.answer_tokens - 2 and not self._held:
            self._held = step.text
            return []
        return super().step(step._replace(text=self._held + step.text))

    def final_usage(self):
        return {"output_tokens": self.output_tokens}

    def failure(self, error):
        start = self.message([], None, 0) | {"usage": {"input_tokens": 0, "output_tokens": 0}}
        opening = [] if self.tokens else [typed("message_start", message=start)]
        return [*opening, *super().failure(error), typed("message_stop")]


class _Responses(apis.Responses):
    def failure(self, error):
        """Whoever is to blame, it is a server's error."""
        error = {"code": "server_error", "message": error["error"]["message"]}
        failed = self.response("failed", output=[], usage=None, error=error)
        return [*([] if self.tokens else self.opening()), self.event("failed", response=failed)]

    @property
    def status(self):
        return {"length": "incomplete", "stop": "completed"}.get(self.job.finish_reason, "failed")

    @property
    def last_event(self):
        return self.status


class MockSglang(Sleeper, MockEngine):
    """`slots` is for each rank. `max_queued` is --max-queued-requests, and `metrics` --enable-metrics.

    `reports_cache` is --enable-cache-report. /health generates a token, and so takes `health_s`; while the
    engine is stalled it gives 503 after 20 times that, and leaves it `is_marked` as unhealthy until it next
    passes. /ready is 503 while it is marked, and both are while it is `loading`.

    `memory_saver` is --enable-memory-saver. Without `cpu_backup`, which is --enable-weights-cpu-backup, a
    sleep leaves it `is_garbled`.
    """

    def __init__(
        self,
        *,
        slots=4,
        kv_tokens=23296,
        max_queued=None,
        reports_cache=False,
        metrics=True,
        loading=False,
        health_s=1.0,
        memory_saver=False,
        cpu_backup=False,
        **settings,
    ):
        super().__init__(slots=slots, **settings)
        self.kv_tokens, self.max_queued, self.reports_cache = kv_tokens, max_queued, reports_cache
        self.loading, self.health_s = loading, health_s
        self.memory_saver, self.cpu_backup = memory_saver, cpu_backup
        self.apis = {
            CHAT: apis.Chat,
            COMPLETIONS: _Completions,
            RESPONSES: _Responses,
            MESSAGES: _Messages,
        }
        self.routes = {
            **self._tokenizer_routes("text"),
            "GET /": lambda _: web.json_response("SGLang is running"),
            "GET /health": self._health,
            "GET /health_generate": self._health,
            "GET /ready": self._ready,
            "GET /v1/models": self._models,
            "GET /v1/loads": self._loads,
            "GET /server_info": self._server_info,
            "GET /get_server_info": self._server_info,
            "GET /model_info": lambda _: {"served_model_name": self.models[0], "is_generation": True},
            "GET /api/tags": self._tags,
            "POST /release_memory_occupation": self._release,
            "POST /resume_memory_occupation": self._resume_memory,
        }
        if metrics:
            self.routes["GET /metrics"] = self._metrics

    def drain(self):
        """SIGTERM: /health and /ready give 503, and open answers finish."""
        self._draining = True

    def pause(self):
        """Like a stall, but /ready tells."""
        self._paused = True
        self.stall()

    def resume(self):
        self._paused = False
        super().resume()

    async def _release(self, _):
        def release():
            self.holds_memory = not self.memory_saver
            self.is_garbled |= self.memory_saver and not self.cpu_backup
            self.forget_prefixes()

        if self._sequences:
            raise Refusal(400, "Memory was not released because requests are still running or queued.")
        await self._fall_asleep(release)
        return web.json_response(None)

    async def _resume_memory(self, _):
        await self._wake(lambda: None)
        return web.json_response(None)

    def _boot(self):
        super()._boot()
        self._draining = self.is_marked = self.is_garbled = False
        self.preemptions = 0
        self.kv_usage = None

    def _ready(self, _):
        is_unready = self.loading or self._draining or self._paused or self.is_marked
        return web.Response(status=503 if is_unready else 200)

    async def _health(self, job):
        self._note_use(job)
        if self.loading or self._draining:
            return web.Response(status=503)
        await asyncio.shield(self._check_health())  # It goes on though its client leaves.
        return web.Response(status=503 if self.is_marked else 200)

    async def _check_health(self):
        for _ in range(20):
            await asyncio.sleep(self.health_s)
            if not self._stalled:
                break
        self.is_marked = self._stalled

    def _no_route(self, job):
        if job.path.startswith(f"{RESPONSES}/"):
            raise _no_store()
        return super()._no_route(job)

    def _check(self, job, api):
        if api.prompt_field not in job.json:
            raise self._malformed(f"body.{api.prompt_field} is missing")
        # The other APIs serve any name.
        if job.path == RESPONSES and job.model and job.model not in self.models:
            raise Refusal(
                404, f"The model '{job.model}' does not exist", "invalid_request_error", param="model"
            )
        if job.json.get("previous_response_id"):
            raise _no_store()
        self._check_lengths(job, api.token_limit()[1] or 0)
        with contextlib.suppress(KeyError, ValueError):
            job.rank = int(job.headers["x-data-parallel-rank"])
        if job.rank is not None and job.rank not in self.ranks:
            raise Refusal(400, f"routed_dp_rank={job.rank} out of range [0, {len(self.ranks)})")
        is_full = self.running >= self.slots * len(self.ranks)
        if self.max_queued is not None and is_full and self.waiting >= self.max_queued:
            if job.path == RESPONSES and not job.stream:
                raise Refusal(400, f"503: {QUEUE_FULL}", "invalid_request_error")
            raise Refusal(503, QUEUE_FULL, "SERVICE_UNAVAILABLE", late=True)

    def _check_lengths(self, job, answer):
        prompt, longest = job.prompt_tokens, self.context_tokens - MARGIN_TOKENS
        is_late = job.path in (RESPONSES, MESSAGES)
        if answer > self.context_tokens and job.path in (CHAT, MESSAGES):
            message = f"max_completion_tokens is too large: {answer}."
            raise Refusal(
                400, f"{message}This model supports at most {self.context_tokens} completion tokens."
            )
        if prompt > longest:
            message = (
                f"Input length ({prompt} tokens) exceeds the maximum allowed length ({longest} tokens). "
            )
            raise Refusal(400, f"{message}{_context_sentence(longest)} Use a shorter input.", late=is_late)
        if prompt + answer > self.context_tokens:
            message = "Requested token count exceeds the model's maximum context length. "
            message += (
                f"{_context_sentence(self.context_tokens)} You requested a total of {prompt + answer} tokens."
            )
            raise Refusal(400, message, late=is_late)

    def _malformed(self, problem):
        return Refusal(400, f"1 validation error:\n  {problem}", "Bad Request")

    def _error(self, path, refusal):
        """On chat and completions the body is flat."""
        error = {"message": refusal.message, "type": refusal.kind or "BadRequestError"}
        if path == MESSAGES:
            kind = {400: "invalid_request_error", 503: "overloaded_error"}.get(refusal.status, "api_error")
            return {"type": "error", "error": error | {"type": kind}}
        error |= {"param": refusal.details.get("param"), "code": refusal.status}
        return {"error": error} if path == RESPONSES else {"object": "error", **error}

    def _stream_error(self, path, refusal):
        error = self._error(path, refusal)
        return error if "error" in error else {"error": error}

    def _models(self, _):
        card = {"object": "model", "created": int(time.time()), "owned_by": "sglang", "parent": None}
        card["max_model_len"] = self.context_tokens
        return {"object": "list", "data": [{"id": model, "root": model} | card for model in self.models]}

    def _tags(self, _):
        """It answers some of Ollama's routes, so those alone do not identify Ollama."""
        name = self.models[0]
        return {"models": [{"name": name, "model": name, "size": 0, "details": {"format": "sglang"}}]}

    def _server_info(self, _):
        return {
            "served_model_name": self.models[0],
            "dp_size": len(self.ranks),
            "page_size": self.block_tokens,
            "max_running_requests": None,
            "max_queued_requests": self.max_queued,
            "max_total_num_tokens": self.kv_tokens,
            "max_req_input_len": self.context_tokens - MARGIN_TOKENS,
            "internal_states": [{"effective_max_running_requests_per_dp": self.slots} for _ in self.ranks],
            "enable_memory_saver": self.memory_saver,
            "enable_weights_cpu_backup": self.cpu_backup,
            "version": VERSION,
        }

    def _load_of(self, rank):
        usage = min(1.0, rank.used_tokens / self.kv_tokens) if self.kv_usage is None else self.kv_usage
        return {
            "num_running_reqs": len(rank.running),
            "num_waiting_reqs": len(rank.waiting),
            "num_used_tokens": rank.used_tokens,
            "max_total_num_tokens": self.kv_tokens,
            "max_running_requests": self.slots,
            "token_usage": usage,
            "cache_hit_rate": rank.cached_tokens / max(1, rank.prompt_tokens),
        }

    def _loads(self, _):
        loads = [
            {"timestamp": time.time(), "dp_rank": number} | self._load_of(rank)
            for number, rank in self.ranks.items()
        ]
        head = {"timestamp": datetime.now(UTC).isoformat(), "version": VERSION}
        return head | {"process_start_time": self.started_at, "loads": loads}

    def _metrics(self, _):
        page = Metrics()
        server = {"model_name": self.models[0], "engine_type": "unified"}
        for number, rank in self.ranks.items():
            labels = server | {"tp_rank": 0, "pp_rank": 0, "moe_ep_rank": 0}
            labels |= {"dp_rank": number} if len(self.ranks) > 1 else {}
            load = self._load_of(rank)
            load["num_queue_reqs"] = load.pop("num_waiting_reqs")
            del load["max_running_requests"]
            if self.preemptions:
                load["num_retracted_requests_total"] = self.preemptions
            for name, value in load.items():
                page.add(f"sglang:{name}", float(value), **labels)
        # These count a request when it has finished, and a series appears with its first count.
        finished = [sequence.job for rank in self.ranks.values() for sequence in rank.finished]
        for stream in sorted({job.stream for job in finished}):
            jobs = [job for job in finished if job.stream == stream]
            labels = server | {"is_streaming": str(stream).lower()}
            page.add("sglang:prompt_tokens_total", float(sum(job.prompt_tokens for job in jobs)), **labels)
            page.add(
                "sglang:generation_tokens_total", float(sum(job.answer_tokens for job in jobs)), **labels
            )
        if cached := sum(job.cached_tokens for job in finished):
            page.add("sglang:cached_tokens_total", float(cached), cache_source="device", **server)
        return page.response()


def _no_store():
    return Refusal(400, "Response store is disabled.", "invalid_request_error")


def _context_sentence(tokens):
    return f"This model's maximum context length is {tokens} tokens on this server."
