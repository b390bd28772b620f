"""Ollama 0.24.0."""

import asyncio
import hashlib
import json
from datetime import UTC, datetime, timedelta

from aiohttp import web

from testbed.engines import apis
from testbed.engines.base import MockEngine, Refusal
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES

VERSION = "0.24.0"
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_DETAILS = {"format": "gguf", "family": "llama", "parameter_size": "134.52M", "quantization_level": "Q8_0"}


def full_name(name):
    """As the lists spell it. A request may leave out the tag, add the library or registry, or change case."""
    name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


class _Chat(apis.Chat):
    has_choices = False
    role_delta = ()

    def delta(self, text):
        return {"delta": {"role": "assistant", "content": text}}


class _Completions(apis.Completions):
    has_choices = False

    def chunk(self, index, text, finish_reason=None):
        """When usage is asked for, every chunk has it, and all but the last say zero."""
        more = {"usage": dict.fromkeys(self.usage(), 0)} if self.wants_usage else {}
        return super().chunk(index, text, finish_reason, **more)


class _Messages(apis.Messages):
    id_prefix = "msg_"


class _NativeChat(apis.Api):
    content_type = "application/x-ndjson"

    def token_limit(self):
        limit = (self.job.json.get("options") or {}).get("num_predict")
        return "num_predict", None if limit == -1 else limit

    def step(self, step):
        return [_line(self.part(step.text, done=False))] if step.text else []

    def closing(self):
        return [_line(self.last_part(""))]

    def failure(self, error):
        return [_line(error)]

    def whole(self):
        return self.last_part(self.text)

    def content(self, text):
        return {"message": {"role": "assistant", "content": text}}

    def part(self, text, **more):
        return {"model": self.job.model, "created_at": _timestamp(), **self.content(text), **more}

    def last_part(self, text):
        counts = {"prompt_eval_count": self.job.prompt_tokens, "eval_count": self.output_tokens}
        times = dict.fromkeys(("total_duration", "load_duration", "prompt_eval_duration", "eval_duration"), 1)
        return self.part(text, done=True, done_reason=self.job.finish_reason, **counts, **times)


class _NativeGenerate(_NativeChat):
    prompt_field = "prompt"

    def content(self, text):
        return {"response": text}


class MockOllama(MockEngine):
    """`slots` is OLLAMA_NUM_PARALLEL, which is for each model. `models` are those pulled, and may be none.

    `loaded` holds the full names of those in memory. A request for another waits `load_s`, and for as long as
    the event `may_load` is clear. Past `max_loaded`, the model used longest ago is unloaded.
    """

    keep_alive_s = 3600

    def __init__(self, *, slots=1, load_s=0.0, max_loaded=3, **settings):
        super().__init__(slots=slots, ranks=0, **settings)
        self.load_s, self.max_loaded = load_s, max_loaded
        self.may_load = asyncio.Event()
        self.may_load.set()
        self.apis = {CHAT: _Chat, COMPLETIONS: _Completions, RESPONSES: apis.Responses, MESSAGES: _Messages}
        self.apis |= {"/api/chat": _NativeChat, "/api/generate": _NativeGenerate}
        self.routes = {
            "GET /": lambda _: web.Response(text="Ollama is running"),
            "HEAD /": lambda _: web.Response(),
            "GET /api/version": lambda _: {"version": VERSION},
            "GET /api/tags": self._tags,
            "GET /api/ps": self._ps,
            "POST /api/show": self._show,
            "GET /v1/models": self._models,
        }

    def _boot(self):
        self.loaded = []

    def _find(self, name):
        if not name:
            raise Refusal(400, "model is required")
        for model in map(full_name, self.models):
            if model.lower() == full_name(str(name).lower()):
                return model
        raise Refusal(404, f"model '{name}' not found", "not_found_error")

    def _no_route(self, job):
        return web.Response(status=404, text="404 page not found")

    def _route(self, job):
        api = self.apis.get(job.path) if job.method == "POST" else None
        is_native = api and issubclass(api, _NativeChat)
        if is_native and isinstance(job.json, dict) and not job.json.get(api.prompt_field):
            return self._load_or_unload(job, api(job, reports_cache=False))
        return super()._route(job)

    async def _load_or_unload(self, job, api):
        """What a native request with no prompt does."""
        job.model = job.json.get("model")
        model = self._find(job.model)
        if job.json.get("keep_alive") == 0:
            self.loaded = [each for each in self.loaded if each != model]
            return api.part("", done=True, done_reason="unload")
        await self._load(model)
        return api.part("", done=True, done_reason="load")

    async def _load(self, model):
        if model not in self.loaded:
            await asyncio.sleep(self.load_s)
            await self.may_load.wait()
        self.loaded = [*(each for each in self.loaded if each != model), model][-self.max_loaded :]

    async def _before_generating(self, job):
        await self._load(job.rank)

    def _ignores_eos(self, body):
        return False

    def _salt(self, job):
        return ""

    def _check(self, job, api):
        if job.path == CHAT and not job.json.get("messages"):
            raise Refusal(400, "[] is too short - 'messages'")
        job.rank = self._find(job.model)
        context = self.context_tokens
        if isinstance(api, _NativeChat):
            job.stream = job.json.get("stream") is not False
            context = (job.json.get("options") or {}).get("num_ctx", context)
            _check_format(job.json.get("format"))
        # A prompt that is too long is cut, and the answer does not say so.
        job.prompt_tokens = min(job.prompt_tokens, context)

    def _malformed(self, problem):
        return Refusal(400, f"invalid character: {problem}")

    def _error(self, path, refusal):
        if path.startswith("/api/"):
            return {"error": refusal.message}
        error = {"message": refusal.message, "type": refusal.kind or "invalid_request_error"}
        if path == MESSAGES:
            return {"type": "error", "error": error, "request_id": "req_1"}
        return {"error": error | {"param": None, "code": None}}

    def _models(self, _):
        card = {"object": "model", "created": int(self.started_at), "owned_by": "library"}
        return {"object": "list", "data": [{"id": full_name(model)} | card for model in self.models] or None}

    def _tags(self, _):
        return {"models": [_entry(full_name(model)) | {"modified_at": _timestamp()} for model in self.models]}

    def _ps(self, _):
        state = {"expires_at": _timestamp(minutes=5), "size_vram": 0, "context_length": self.context_tokens}
        return {"models": [_entry(model) | state for model in self.loaded]}

    def _show(self, job):
        self._find(job.json.get("model") if isinstance(job.json, dict) else None)
        facts = {"general.architecture": "llama", "llama.context_length": 8192}
        return {"details": _DETAILS, "model_info": facts, "capabilities": ["completion"]}


def _check_format(schema):
    """The client's mistake, but the status is 500."""
    if isinstance(schema, dict):
        if schema.get("type", "object") not in _JSON_TYPES:
            raise Refusal(500, "invalid JSON schema in format")
    elif schema not in (None, "", "json"):
        raise Refusal(500, f'invalid format: {schema!r}; expected "json" or a valid JSON Schema object')


def _entry(name):
    digest = hashlib.sha256(name.encode()).hexdigest()
    return {"name": name, "model": name, "size": 144811118, "digest": digest, "details": _DETAILS}


def _timestamp(**later):
    return (datetime.now(UTC) + timedelta(**later)).isoformat().replace("+00:00", "Z")


def _line(document):
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"
