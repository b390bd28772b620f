"""llama.cpp's server, build 9222, with --metrics."""

from aiohttp import web

from testbed.engines import apis
from testbed.engines.base import Metrics, MockEngine, Refusal
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES


class _Choices:
    id_prefix = "chatcmpl-"

    @property
    def output_tokens(self):
        """Its usage counts the first choice alone."""
        return self.job.generated[0]

    def timings(self):
        cached = self.job.cached_tokens
        return {
            "cache_n": cached,
            "prompt_n": self.job.prompt_tokens - cached,
            "predicted_n": self.output_tokens,
        }

    def whole(self):
        return super().whole() | {"timings": self.timings()}


class _Chat(_Choices, apis.Chat):
    role_delta = (("role", "assistant"), ("content", None))

    def last_chunk(self, step):
        more = {} if self.wants_usage else {"timings": self.timings()}
        return self.choice_chunk(step.index, {"delta": {}}, step.finish_reason, **more)

    def usage_chunk(self):
        return super().usage_chunk(timings=self.timings())


class _Completions(_Choices, apis.Completions):
    wants_usage = False  # It is on the last chunk, asked for or not.

    def last_chunk(self, step):
        return self.chunk(step.index, "", step.finish_reason, usage=self.usage(), timings=self.timings())


class _Messages(apis.Messages):
    def final_usage(self):
        return {"output_tokens": self.output_tokens}


class _Responses(apis.Responses):
    numbers_events = False


class MockLlamaCpp(MockEngine):
    """`slots` is --parallel, and `context_tokens` is for each. While `loading`, every route is 503."""

    reports_cache = True

    def __init__(self, *, slots=2, context_tokens=4096, loading=False, **settings):
        super().__init__(slots=slots, context_tokens=context_tokens, **settings)
        self.loading = loading
        self.apis = {CHAT: _Chat, COMPLETIONS: _Completions, RESPONSES: _Responses, MESSAGES: _Messages}
        self.routes = {
            "GET /health": lambda _: {"status": "ok"},
            "GET /v1/models": self._models,
            "GET /props": self._props,
            "GET /slots": self._slots,
            "GET /metrics": self._metrics,
        }

    def _route(self, job):
        if self.loading:
            raise Refusal(503, "Loading model", "unavailable_error")
        return super()._route(job)

    def _no_route(self, job):
        raise Refusal(404, "File Not Found", "not_found_error")

    def _check(self, job, api):
        job.model = self.models[0]
        if api.prompt_field not in job.json:
            raise Refusal(400, f"'{api.prompt_field}' is required")
        if job.json.get("previous_response_id"):
            raise Refusal(400, "llama.cpp does not support 'previous_response_id'.")
        if job.prompt_tokens >= self.context_tokens:
            message = f"request ({job.prompt_tokens} tokens) exceeds the available context size "
            message += f"({self.context_tokens} tokens), try increasing it"
            sizes = {"n_prompt_tokens": job.prompt_tokens, "n_ctx": self.context_tokens}
            raise Refusal(400, message, "exceed_context_size_error", **sizes)

    def _salt(self, job):
        return None if job.json.get("cache_prompt") is False and job.path != MESSAGES else ""

    def _answered(self, api, request):
        """It hangs up after a stream, though its headers promised to keep the connection."""
        if api.job.stream and request.transport:
            request.transport.close()

    def _malformed(self, problem):
        return Refusal(500, f"[json.exception.parse_error.101] parse error: {problem}", "server_error")

    def _error(self, path, refusal):
        kind = refusal.kind or "invalid_request_error"
        return {
            "error": {"code": refusal.status, "message": refusal.message, "type": kind, **refusal.details}
        }

    def _models(self, _):
        name = self.models[0]
        card = {"id": name, "aliases": [name], "object": "model", "created": int(self.started_at)}
        card |= {"owned_by": "llamacpp", "meta": {"n_ctx": self.context_tokens, "n_ctx_train": 8192}}
        return {"models": [{"name": name, "model": name, "type": "model"}], "object": "list", "data": [card]}

    def _props(self, _):
        return {
            "default_generation_settings": {"params": {}, "n_ctx": self.context_tokens},
            "total_slots": self.slots,
            "model_alias": self.models[0],
            "endpoint_slots": True,
            "endpoint_metrics": True,
            "is_sleeping": False,
        }

    def _slots(self, job):
        if job.query.get("fail_on_no_slot") and self.running >= self.slots:
            raise Refusal(503, "no slot available", "unavailable_error")
        slot = {"n_ctx": self.context_tokens, "speculative": False}
        slots = [
            {"id": number, **slot, "is_processing": number < self.running} for number in range(self.slots)
        ]
        return web.json_response(slots)

    def _metrics(self, _):
        rank, page = self.ranks[0], Metrics()
        page.add("llamacpp:prompt_tokens_total", rank.prompt_tokens - rank.cached_tokens)
        page.add("llamacpp:tokens_predicted_total", sum(each.job.answer_tokens for each in rank.finished))
        page.add("llamacpp:n_decode_total", rank.generated_tokens)
        page.add("llamacpp:requests_processing", self.running)
        page.add("llamacpp:requests_deferred", self.waiting)
        response = page.response()
        # Not Unix time, whatever its name. It only tells one run from another.
        response.headers["Process-Start-Time-Unix"] = str(int(self.started_at * 1e6) % 10**9)
        return response
