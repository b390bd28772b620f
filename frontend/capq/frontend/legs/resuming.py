"""Continues a stream on another replica, so that its client sees one answer with a pause in it."""

from __future__ import annotations

import json
from typing import Any

from capq.admission.bodies import RequestBody
from capq.apis import errors
from capq.apis.continuation.continuation import CannotResume, Continuation, Ending, ToolCall
from capq.apis.continuation.seam import Seam
from capq.apis.dialect import Dialect, Transcript
from capq.apis.errors import HttpError
from capq.apis.events import SseSplitter
from capq.apis.http import Head, Headers
from capq.engines.engine import UNEXPECTED_ANSWER
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.filter import Filter
from capq.frontend.filters.gate import Gate
from capq.frontend.legs.leg import Leg, Result
from capq.frontend.retry import Failure
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import NO_USAGE, Outcome, Usage

MAX_TEXT_BYTES = 4 << 20
TOKENIZE_TIMEOUT_S = 2.0

_FINISHES = ("stop", "length", "tool_calls", "content_filter", "repetition")


class Resumer:
    """Keeps what is needed to continue one stream. Its first leg writes to `gate`, the rest to a splice."""

    def __init__(
        self, client: Downstream, dialect: Dialect, kind: type[Continuation], body: RequestBody
    ) -> None:
        self.transcript = Transcript()
        self.gate = Gate(client, dialect, kind.closing, self.transcript)
        self.route = kind.route
        self.splice: Splice | None = None
        self._client = client
        self._kind = kind
        self._body = body
        self._continuation: Continuation | None = None

    def account(self) -> None:
        """Counts what it keeps in the bodies' budget, and lets go of all of it if that has no room."""
        transcript, body = self.transcript, self._body
        text_bytes = len(transcript.text)
        if text_bytes > MAX_TEXT_BYTES or not body.keep(text_bytes + len(self.gate.opening)):
            transcript.obstacle = transcript.obstacle or "there was no room to keep its request and its text"
        if transcript.obstacle and not self.splice:
            transcript.text.clear()
            self.gate.opening = b""
            body.drop()

    def obstacle(self) -> str:
        """Says why the stream cannot be resumed, if it cannot. Only now is its request parsed."""
        self.account()
        transcript = self.transcript
        if not (transcript.obstacle or transcript.events):
            transcript.spoil("it was cut in its opening")
        if not (transcript.obstacle or self._continuation):
            try:
                self._continuation = self._kind(self._body.peek(), self.gate.opening, transcript)
            except CannotResume as error:
                transcript.spoil(str(error))
        return transcript.obstacle

    async def prepare(self, replica: ReplicaClient, prefix: bytes, headers: Headers) -> bytes:
        """Makes a new splice, and gives the request for its leg. Raises CannotResume."""
        if not replica.engine.continues:
            raise CannotResume("the replica that it got cannot continue a text")
        continuation = self._continuation
        assert continuation
        seam = Seam(self.transcript.text.decode(), continuation.stop_strings)

        async def post(path: bytes, question: dict[str, Any]) -> Any:
            body = json.dumps(question).encode()
            return json.loads(
                (await call(replica, b"POST", prefix + path, headers, body, TOKENIZE_TIMEOUT_S)).body
            )

        async def tokenize(request: dict[str, Any]) -> list[int]:
            if replica.engine.name == "llama.cpp":
                rendered = await post(b"/apply-template", request) if "messages" in request else request
                request = {"content": rendered["prompt"]}
            return list((await post(b"/tokenize", request | {"add_special_tokens": False}))["tokens"])

        try:
            old, new = [await tokenize(each) for each in continuation.prompts(seam.prompt_text)]
            added = await tokenize({"model": continuation.model, "prompt": seam.prompt_text})
        except UNEXPECTED_ANSWER:
            raise CannotResume("the replica did not tokenize its prompt") from None
        if new != old + added:
            raise CannotResume("its new prompt would not be the old one followed by its text")
        tokens = len(added)
        self.gate.take_withheld()
        self.splice = Splice(self._client, continuation, seam, self.transcript, tokens)
        default_limit = replica.engine.completion_tokens if self.route == "/v1/completions" else None
        request, self.splice.is_muted = continuation.request(seam.prompt_text, tokens, default_limit)
        return request

    def leg_ended(self, result: Result, leg: Leg) -> Result:
        """Ends the stream if it is whole. Else it gives an error, since the client awaits more."""
        splice, url = self.splice, leg.replica.info.url
        if splice and splice.is_spoiled:
            error = errors.replica_failed(url, "it did not continue the text")
            return Result(502, Outcome.UNSPECIFIED, error)
        if splice and result.outcome is Outcome.SERVED:
            splice.finish(leg.usage())
        elif self.gate.is_complete and result.error:  # Only the end of the connection was lost.
            self._client.send(None, b"", True)
            return Result(200, Outcome.SERVED)
        elif not result.error and (splice or self.gate.withholds_error):
            if result.outcome is Outcome.SERVED:  # It ended after its text, but without its last event.
                result = Result(502, Outcome.FAILED)
            status, code = max(result.status, 400), result.error_code or "replica_failed"
            failure = Failure.DIED if result.outcome is Outcome.FAILED else None
            return Result(status, result.outcome, HttpError(status, code, f"replica {url} failed"), failure)
        return result


class Splice(Filter):
    """Takes the chunks of a continuation, and gives the client their text in the events of its own API."""

    def __init__(
        self,
        client: Downstream,
        continuation: Continuation,
        seam: Seam,
        transcript: Transcript,
        old_tokens: int,
    ) -> None:
        super().__init__(client)
        self.is_muted = False  # The answer is at its limit, and the leg runs only to count the prompt.
        self.is_spoiled = False  # The engine has sent what cannot be joined to the answer.
        self._continuation = continuation
        self._seam = seam
        self._transcript = transcript
        self._old_tokens = old_tokens
        self._splitter = SseSplitter()
        self._ending = Ending()
        self._has_failed = False

    @property
    def has_stopped(self) -> bool:
        """Whether a stop string at the seam has ended the answer, though the engine goes on."""
        return self._seam.stop_string is not None

    def usage(self, of_leg: Usage = NO_USAGE) -> Usage:
        """Gives the usage of the whole answer. The leg had the old text in its prompt."""
        prompt = max(0, of_leg.prompt_tokens - self._old_tokens)
        output = self._old_tokens + (0 if self.is_muted else of_leg.output_tokens)
        return Usage(prompt, min(prompt, of_leg.cached_tokens), output)

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        """Passes on text. The end waits for `finish`, since the leg may yet turn out to have failed."""
        for _, payload in self._splitter.feed(data):
            if payload != b"[DONE]" and not (self.is_muted or self.is_spoiled or self._has_failed):
                try:
                    self._read(json.loads(payload))
                except UNEXPECTED_ANSWER:
                    self.is_spoiled = True

    def finish(self, of_leg: Usage) -> None:
        ending = self._ending
        self._write(self._seam.feed("", end=True))
        if self.has_stopped:
            ending = Ending("stop", self._seam.stop_string)
        ending.finish_reason = ending.finish_reason or ("length" if self.is_muted else "stop")
        ending.usage = self.usage(of_leg)
        self._client.send(None, self._continuation.last_events(ending), True)

    def _read(self, chunk: dict[str, Any]) -> None:
        self._has_failed = bool(chunk.get("error"))
        for choice in chunk.get("choices") or ():
            delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
            if reason and reason not in _FINISHES:
                self._has_failed = True
                return
            # A reasoning parser that has not seen the start of the answer may take the rest for reasoning.
            if any(value for key, value in delta.items() if key not in ("role", "content", "tool_calls")):
                raise ValueError
            self._write(self._seam.feed(delta.get("content") or choice.get("text") or ""))
            for part in delta.get("tool_calls") or ():
                self._add_to_call(self._ending.tool_calls.setdefault(part.get("index", 0), ToolCall()), part)
            if reason:
                stop = choice.get("stop_reason") or choice.get("matched_stop")
                self._ending.finish_reason = reason
                self._ending.stop_string = stop if stop in self._continuation.stop_strings else None

    def _write(self, text: str) -> None:
        if text:
            self._transcript.add(text)
            self._client.send_event(self._continuation.text_event(text))

    @staticmethod
    def _add_to_call(call: ToolCall, part: dict[str, Any]) -> None:
        function = part.get("function") or {}
        call.id, call.name = call.id or part.get("id") or "", call.name or function.get("name") or ""
        call.arguments += function.get("arguments") or ""
