"""The HTTP server that the mock engines share: routes, records, refusals, and starting and stopping."""

import asyncio
import contextlib
import inspect
import json
import time

from aiohttp import web

from testbed.canned import CHARS_PER_TOKEN, WORDS
from testbed.engines.scheduler import Job, Rank, Scheduler
from testbed.sockets import LOOPBACK, ReservedPort, close_server
from testbed.waiting import eventually

MODEL = "smol"
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


class Refusal(Exception):
    """An error, which each engine words in its own way. If it is `late`, a stream gets 200 and an event."""

    def __init__(self, status, message, kind=None, *, late=False, **details):
        super().__init__(message)
        self.status, self.message, self.kind = status, message, kind
        self.late, self.details = late, details


class MockEngine(Scheduler):
    """`requests` holds a `Job` for each request to generate, and `probes` one for each other request.

    `routes` maps "GET /path" to a function of the `Job` that returns JSON or a response. Tests may edit it.
    An answer has `answer_tokens` tokens, unless the request's limit is lower or it has `ignore_eos`.
    """

    keep_alive_s = 5
    # Whether a stream's headers are sent while it waits for a slot, or only with its first token.
    answers_early = False
    reports_cache = False

    def __init__(self, *, slots, ranks=1, models=(MODEL,), context_tokens=2048, token_s=0.0, port=0):
        super().__init__(slots, ranks, token_s)
        self._port = ReservedPort(port)
        self._http = self._listener = None
        self._busy = set()
        self.url = f"http://{self._port.address}"
        self.models = list(models)
        self.context_tokens = context_tokens
        self.answer_tokens = len(WORDS)
        self.requests, self.probes = [], []
        self.routes, self.apis = {}, {}

    def __repr__(self):
        return f"<{type(self).__name__} {self.url}>"

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.close()

    async def start(self):
        """Starts as a new process does: with a new start time, no cache, and counters at zero."""
        self.started_at = time.time()
        self.ranks = {key: Rank() for key in self.ranks}
        self._boot()
        self.resume()
        self._http = web.Server(
            self._handle, handler_cancellation=True, keepalive_timeout=self.keep_alive_s, access_log=None
        )
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._http, LOOPBACK, self._port.number, backlog=2048)
        return self

    async def close_port(self):
        """Does what SIGTERM does to vLLM and llama.cpp: the port refuses, and open requests hang."""
        self.stall()
        if self._listener:
            await close_server(self._listener)
            self._listener = None
        for connection in self._http.connections if self._http else ():
            if connection.transport and connection not in self._busy:
                connection.transport.close()

    async def stop(self):
        """Dies as a process would: the port refuses and every connection drops."""
        await self.close_port()
        if self._http:
            for connection in self._http.connections:
                if connection.transport:
                    connection.transport.abort()
            await eventually(lambda: not self._busy)
            await self._http.shutdown(1)
            self._http = None

    async def restart(self):
        await self.stop()
        await self.start()

    async def close(self):
        await self.stop()
        self._port.close()

    def fail(self, status, message, kind=None):
        """Ends every open answer with an error."""
        for job in {sequence.job for sequence in self._sequences}:
            job.steps.put_nowait(Refusal(status, message, kind, late=True))

    async def load(self):
        """Returns how many sequences run and how many wait, as the real servers of testbed.outside do."""
        return self.running, self.waiting

    async def until(self, running=0, waiting=0):
        await eventually(self.load, equals=(running, waiting))

    def _boot(self):
        """Resets whatever else a new process would not have."""

    def _check(self, job, api):
        """Raises the `Refusal` that the engine would, and may adjust the job."""

    async def _before_generating(self, job):
        pass

    def _answered(self, api, request):
        pass

    def _malformed(self, problem):
        """The `Refusal` of a body that is no JSON object."""
        raise NotImplementedError

    def _error(self, path, refusal):
        """The body of an error."""
        raise NotImplementedError

    def _no_route(self, job):
        return web.json_response({"detail": "Not Found"}, status=404)

    def _route(self, job):
        """Returns the route's answer, or None if the job is one to generate for."""
        if job.method == "POST" and job.path in self.apis:
            return None
        return self.routes.get(f"{job.method} {job.path}", self._no_route)(job)

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        job = Job(request.method, request.path, dict(request.query), headers, await request.content.read())
        with contextlib.suppress(ValueError, RecursionError):
            job.json = json.loads(job.body)
        (self.requests if job.method == "POST" and job.path in self.apis else self.probes).append(job)
        self._busy.add(request.protocol)
        try:
            answer = self._route(job)
            answer = self._generate_for(job, request) if answer is None else answer
            answer = await answer if inspect.isawaitable(answer) else answer
            return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)
        except Refusal as refusal:
            return web.json_response(self._error(job.path, refusal), status=refusal.status)
        except asyncio.CancelledError:
            job.abandoned = True
            raise
        finally:
            self._busy.discard(request.protocol)
            self._withdraw(job)

    async def _generate_for(self, job, request):
        api = self._read(job)
        stream = web.StreamResponse(headers={"content-type": api.content_type})

        async def send(frames):
            try:
                await stream.prepare(request)
                if frames:
                    await stream.write(b"".join(frames))
            except ConnectionError:
                raise asyncio.CancelledError from None

        try:
            self._check(job, api)
            await self._before_generating(job)
            self._submit(job)
            if job.stream and self.answers_early:
                await send(api.opening())
            async for step in _steps(job):
                if job.stream:
                    await send(([] if stream.prepared else api.opening()) + api.step(step))
            ending = api.closing() if job.stream else None
        except Refusal as refusal:
            if not (job.stream and refusal.late):
                raise
            ending = api.failure(self._stream_error(job.path, refusal))
        if job.stream:
            await send(ending)
            with contextlib.suppress(ConnectionError):
                await stream.write_eof()
        self._answered(api, request)
        return stream if job.stream else api.whole()

    def _stream_error(self, path, refusal):
        return self._error(path, refusal)

    def _read(self, job):
        if not isinstance(job.json, dict):
            raise self._malformed("the body is not a JSON object")
        body = job.json
        api = self.apis[job.path](job, self.reports_cache)
        job.prompt, job.prompt_tokens = _prompt_of(body), len(tokens_of(body))
        job.model = body.get("model") or ""
        job.stream = bool(body.get("stream"))
        job.choices = (body.get("n") or 1) if api.has_choices else 1
        limit = api.token_limit()[1] or self.context_tokens
        if not (isinstance(limit, int) and isinstance(job.choices, int) and min(limit, job.choices) > 0):
            raise Refusal(400, "n and the limit on tokens must be positive integers")
        limit = min(limit, max(1, self.context_tokens - job.prompt_tokens))
        stops = self.answer_tokens < limit and not self._ignores_eos(body)
        job.answer_tokens, job.finish_reason = (self.answer_tokens, "stop") if stops else (limit, "length")
        return api

    def _tokenizer_routes(self, text_field):
        return {
            "POST /tokenize": lambda job: {"tokens": tokens_of(job.json)},
            "POST /detokenize": lambda job: {text_field: "".join(map(chr, job.json["tokens"]))},
        }

    def _ignores_eos(self, body):
        return body.get("ignore_eos")


class Metrics:
    """A Prometheus page."""

    def __init__(self):
        self._families = {}

    def add(self, name, value, **labels):
        pairs = ",".join(f'{label}="{labels[label]}"' for label in sorted(labels))
        self._families.setdefault(name, []).append(
            f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"
        )

    def response(self):
        lines = []
        for name, samples in self._families.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP {name} {name}", f"# TYPE {name} {kind}", *samples]
        return web.Response(text="\n".join(lines) + "\n")


async def _steps(job):
    unfinished = job.choices
    while unfinished:
        step = await job.steps.get()
        if isinstance(step, Refusal):
            raise step
        unfinished -= bool(step.finish_reason)
        yield step


def _prompt_of(body):
    return _flat([body.get(name) for name in _PROMPT_FIELDS])


def tokens_of(body):
    """A stand-in for a tokenizer. Only the text of an answer that is continued can be decoded again."""
    if body.get("continue_final_message"):
        *earlier, begun = body["messages"]
        return tokens_of({"tools": body.get("tools"), "messages": earlier}) + list(map(ord, begun["content"]))
    return [0] * max(1, len(_prompt_of(body)) // CHARS_PER_TOKEN)


def _flat(value):
    """A stand-in for a chat template."""
    if isinstance(value, dict):
        return _flat(
            [value[key] for key in sorted(value, reverse=True) if key not in ("type", "cache_control")]
        )
    if isinstance(value, list):
        return "".join(map(_flat, value))
    return "" if value is None else str(value)
