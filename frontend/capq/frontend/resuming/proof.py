"""Has a replica show, in its own tokens, that a new prompt is the old one followed by the answer so far."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from capq.apis.answer import Answer
from capq.apis.dialect import UNDECODABLE, Dialect
from capq.apis.http import Headers
from capq.apis.neutral import Inexpressible, Json
from capq.apis.translation.translation import Chat, Translation, load_event, other_fields, with_reasoning
from capq.engines.engine import UNEXPECTED_ANSWER, Continuing
from capq.frontend.resuming.plan import CannotResume
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import DECODE, PoolRoute

TOKENIZE_TIMEOUT_S = 10.0
GENERATE_TIMEOUT_S = 120.0  # For one token, after a prompt that may be long.

_STREAMING = ("stream", "stream_options")


class Witness:
    """The questions that capq asks a replica which is to resume a stream. Each may raise CannotResume."""

    def __init__(self, replica: ReplicaClient, prefix: bytes, headers: Headers, pool: PoolRoute) -> None:
        self.replica = replica
        # A question holds a slot, so it gets no longer than a request would.
        self._generate_s = min(GENERATE_TIMEOUT_S, pool.first_byte_timeout_s or GENERATE_TIMEOUT_S)
        self._prefix = prefix
        self._headers = headers

    async def post(self, path: str, question: Json, timeout_s: float = TOKENIZE_TIMEOUT_S) -> Json:
        body, target = json.dumps(question).encode(), self._prefix + path.encode()
        reply = await call(self.replica, b"POST", target, self._headers, body, timeout_s)
        with suppress(Inexpressible):
            if reply.status == 200:
                return load_event(reply.body)
        if reply.failure:
            raise CannotResume("the replica that was to resume it could not be reached, or died too")
        outcome = f"status {reply.status}" if reply.status else "no whole answer came in time"
        raise CannotResume(f"a replica did not answer a question: {path}, {outcome}")

    async def generate(self, route: str, question: Json) -> Json:
        return await self.post(route, question, self._generate_s)

    async def stores(self, route: str, request: Json) -> bool:
        """Says whether it stores responses. vLLM tells that in no other way than by doing it."""
        question = {"model": request.get("model"), "input": "Hi", "max_output_tokens": 1}
        name = str((await self.generate(route, question)).get("id"))
        target = self._prefix + f"{route}/{quote(name)}".encode()
        reply = await call(self.replica, b"GET", target, self._headers, b"", TOKENIZE_TIMEOUT_S)
        return reply.status not in (400, 404, 405)

    async def count_prompt(self, route: str, dialect: Dialect, request: Json) -> int:
        """Runs a request that is limited to one token, and gives the length of its prompt."""
        question = other_fields(request, _STREAMING)
        document, answer = await self.generate(route, question), Answer()
        try:
            dialect.read(dialect.decode(json.dumps(document)), answer)
        except UNDECODABLE:
            raise CannotResume("a replica did not count its prompt") from None
        return answer.usage.prompt_tokens


class Extension(NamedTuple):
    """A request whose prompt is proven to continue the old one."""

    fields: Json
    prompt_tokens: int
    kept_tokens: int


class Prover:
    """Extends one request's prompt on one replica. Each method may raise CannotResume or Inexpressible."""

    chat: Chat
    _old: list[int]  # The old prompt.

    def __init__(self, witness: Witness, continuing: Continuing) -> None:
        self._witness = witness
        self._continuing = continuing

    async def translate(self, request: Json, translation: Translation, prompt_tokens: int) -> None:
        """Finds the chat whose prompt is as long as the engine has said the request's own is, if it has."""
        for style in (styles := self._continuing.styles[: None if translation.limit else 1]):
            self.chat = translation.to_chat(request, style)
            try:
                self._old = await self._tokenize(self.chat.fields)
            except CannotResume:
                if style is styles[-1]:
                    raise
            else:
                if prompt_tokens in (0, len(self._old)):
                    return
        raise CannotResume("its prompt would not be the same on the other replica")

    async def check_defaults(self) -> None:
        """Makes sure that the replica adds no field to the chat that would lose its meaning at the cut."""
        penalizes = self._continuing.penalizes_output
        if not penalizes or self._witness.replica.info.role == DECODE:  # That one generates nothing alone.
            return
        try:
            if await penalizes(self._witness.generate, self.chat.fields):
                raise CannotResume("a field may lose its meaning at the cut: the model's repetition penalty")
        except UNEXPECTED_ANSWER:
            raise CannotResume("a replica did not answer a question: it gave no logprobs") from None

    async def extend(self, reasoning: str, text: str, seam: int) -> Extension:
        """Puts the answer so far, up to `seam` in its text, at the end of the prompt."""
        fields, old, kept = self.chat.fields, self._old, text[:seam]
        if not kept and reasoning:
            raise CannotResume("it was cut in the first word after its reasoning")
        if not kept:
            return Extension(fields, len(old), 0)
        if seam < len(text):
            model = {"model": fields.get("model")}
            start, whole = [await self._tokenize(model | {"prompt": each}) for each in (kept, text)]
            if whole[: len(start)] != start:
                raise CannotResume("its text would be cut inside a token")
        fields = _extended(fields, reasoning.strip("\n"), kept)  # The template's marks have their own.
        new = await self._tokenize(fields)
        # Tokenizers drop a space at the start of what they decode, so both begin with the same token.
        before, after = [await self._detokenize(tokens[len(old) - 1 :]) for tokens in (old, new)]
        if not (
            new[: len(old)] == old
            and after.startswith(before)
            and _says(after[len(before) :], reasoning, kept)
        ):
            raise CannotResume("its new prompt would not be the old one followed by its text")
        return Extension(fields, len(new), len(new) - len(old))

    async def _tokenize(self, request: Json) -> list[int]:
        tokens = await self._continuing.tokenize(self._witness.post, other_fields(request, _STREAMING))
        if not (tokens and isinstance(tokens, list)):
            raise CannotResume("a replica did not answer a question: /tokenize gave no tokens")
        return tokens

    async def _detokenize(self, tokens: list[int]) -> str:
        question = {"model": self.chat.fields.get("model"), "tokens": tokens, "skip_special_tokens": False}
        answer = await self._witness.post("/detokenize", question)
        return str(answer.get(self._continuing.detokenized_field))


def _extended(request: Json, reasoning: str, text: str) -> Json:
    match request:
        case {
            "messages": [*earlier, {"role": "assistant", "content": str(begun)} as last],
            "continue_final_message": True,
        }:
            messages = [*earlier, last | {"content": begun + text}]
        case {"messages": list(earlier)}:
            messages = [*earlier, with_reasoning({"role": "assistant", "content": text}, reasoning)]
        case {"prompt": str(prompt) | [str(prompt)]}:
            return request | {"prompt": prompt + text}
        case _:
            raise Inexpressible("its prompt is a batch, or token ids")
    return request | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _says(added: str, reasoning: str, text: str) -> bool:
    """Says whether an addition to a prompt is the answer. A template puts its own marks round reasoning."""
    if not reasoning:
        return added == text
    text = text.lstrip()
    return bool(text) and added.endswith(text) and reasoning.strip() in added[: -len(text)]
