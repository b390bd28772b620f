"""Makes the version of a request that one replica can take. Nearly always that is the client's own.

A server that has only chat gets a chat. A provider gets no field of an engine. Neither gets reasoning that
another maker has signed. What a server lacks is found from its errors, and is remembered for a while.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic, time
from typing import Final

from capq.admission.admission import Admission
from capq.admission.request import ClientRequest
from capq.apis import signatures
from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.http import Head, without
from capq.apis.parsing import LONG_BODY_BYTES, BodyQuery, summarize
from capq.apis.rewriting import Quirk, Rewrite, Rewritten, quirk_in
from capq.apis.translation import TRANSLATIONS
from capq.apis.translation.translation import CHAT_ROUTE, TRANSLATED_ROUTES
from capq.apis.translation.translator import Translator
from capq.frontend.downstream.interface import Sink
from capq.frontend.filters.translated import Translated
from capq.frontend.upstream.replicas import ReplicaClient
from capq.session.routes import Target

_NOT_FOR_A_CHAT: Final = (b"accept-encoding", b"anthropic-version", b"anthropic-beta", b"openai-beta")


class Versions:
    """The versions of one request: that of its present leg, and the chat that its answer comes from."""

    def __init__(self, request: ClientRequest) -> None:
        self.current = request
        self.quirks = Quirk.NONE  # Those of the replica that it is at.
        # The kept chat lacks these, since it was written for a provider. A server of the fleet must get them.
        self.withheld: dict[str, object] = {}
        self._original = request
        self._has_begun = False
        self._rewritten = Rewritten()
        self._kept = request  # Each later leg is written from this.
        self._learned: dict[tuple[str, str], Quirk] = {}  # From its own errors, by replica and model.

    def arrived(self, target: Target, replica: ReplicaClient) -> None:
        """Starts from what a replica is known not to take, by its engine and by its latest answers."""
        route, engine = self._kept.endpoint.route, replica.engine
        self.quirks = replica.quirks.of(route, target.model, monotonic())
        self.quirks |= self._learned.get((replica.info.url, target.model), Quirk.NONE)
        if engine.name and route not in engine.api_routes and _may_be_translated(self._kept):
            self.quirks |= Quirk.CHAT_ONLY

    def rewrite_for(self, target: Target, replica: ReplicaClient) -> Rewrite | None:
        """Drops the last leg's version, and says what the next one needs, if it may need anything."""
        request = self._kept
        self._replace(request)
        if self._has_begun:  # The rest must come in the API of the beginning.
            self.quirks &= ~Quirk.CHAT_ONLY
        if not (request.summary.is_json and request.body.is_complete):
            return None
        may_cross = target.may_cross and request.endpoint.route in TRANSLATED_ROUTES
        if may_cross and not (replica.is_provider or request.encoding):
            may_cross = request.body.held_bytes < LONG_BODY_BYTES and signatures.may_have_seal(
                request.body.peek()
            )
        if not (self.quirks or may_cross or replica.is_provider):
            return None
        return Rewrite(request.endpoint.route, self.quirks, replica.is_provider, may_cross)

    async def make(self, admission: Admission, rewrite: Rewrite) -> None:
        """Sets `current`. Raises HttpError."""
        request = self._kept
        body, query = request.body, BodyQuery(encoding=request.known_encoding, rewrite=rewrite)
        if request.summary.size >= LONG_BODY_BYTES:
            cause = f"a body that must be rewritten for its server may have {LONG_BODY_BYTES >> 20} MiB"
            raise HttpError(413, "body_size", cause)
        if query.encoding or not body.is_small():
            summary = await admission.summarize_large(body.chunks.copy(), query)
        else:
            summary = summarize(body.peek(), query)
        assert summary.rewritten is not None
        rewritten = self._rewritten = summary.rewritten
        if rewritten.body:
            self.current, rewritten.body = _with_body(request, rewritten.body), b""
        if Quirk.CHAT_ONLY in rewrite.quirks:
            _make_chat(self.current)

    def learn(self, target: Target, replica: ReplicaClient, status: int, message: str) -> bool:
        """Takes the opening of an answer, and says whether another version might be served in its place."""
        request = self.current
        if status < 300:
            if self.quirks:
                replica.quirks.served(self._kept.endpoint.route, target.model, self.quirks, monotonic())
            return False
        is_abroad, route = replica.is_provider or target.may_cross, request.endpoint.route
        quirk = quirk_in(status, message, route, is_translated=request.is_translation, is_abroad=is_abroad)
        may_become_chat = _may_be_translated(request) and not self._has_begun
        if quirk in self.quirks or (quirk is Quirk.CHAT_ONLY and not may_become_chat):
            return False
        self.quirks = self._learned[replica.info.url, target.model] = self.quirks | quirk
        return True

    def begin(
        self, head: Head, sink: Sink, replica: ReplicaClient, on_failure: Callable[[HttpError], None]
    ) -> Translated | None:
        """Takes the head that the client is to get. Gives the filter for the answer, if it needs one."""
        original, rewritten, self._has_begun = self._original, self._rewritten, True
        if rewritten.left_out:
            head.headers.append((b"x-capq-left-out", ", ".join(dict.fromkeys(rewritten.left_out)).encode()))
        if not self.current.is_translation:
            self._replace(original)
            return None
        self._kept, endpoint = self.current, original.endpoint
        original.body.drop()
        if (
            replica.is_provider
            and not original.tenant.name
            and (salt := rewritten.settings.get("cache_salt"))
        ):
            self.withheld = {"cache_salt": salt}  # A tenant's salt is set for each leg anyway.
        translator = Translator(
            TRANSLATIONS[endpoint.route], rewritten.settings, rewritten.tools, int(time())
        )
        length_errors = replica.engine.length_errors
        return Translated(
            sink, translator, endpoint.dialect, length_errors, on_failure, streams=original.streams
        )

    def close(self) -> None:
        self._replace(self._original)
        if self._kept is not self._original:
            self._kept.body.close()

    def _replace(self, request: ClientRequest) -> None:
        if self.current is not self._original and self.current is not self._kept:
            self.current.body.close()
        self.current, self._rewritten = request, Rewritten()


def may_need_versions(request: ClientRequest, target: Target, replica: ReplicaClient) -> bool:
    return target.may_cross or replica.is_provider or request.endpoint.route in TRANSLATED_ROUTES


def _may_be_translated(request: ClientRequest) -> bool:
    summary = request.summary
    return request.endpoint.route in TRANSLATED_ROUTES and summary.is_json and bool(summary.model)


def _with_body(original: ClientRequest, data: bytes) -> ClientRequest:
    request = ClientRequest(original.head, original.endpoint, original.body.beside(data), original.id)
    request.tenant, request.headers = original.tenant, without(original.headers, [b"content-encoding"])
    request.summary, request.name_place = original.summary.of_copy(len(data)), original.name_place
    request.runs_in_background = original.runs_in_background
    request.head = request.head.with_target(request.head.target)
    request.head.fields = {k: v for k, v in request.head.fields.items() if k != b"content-encoding"}
    return request


def _make_chat(request: ClientRequest) -> None:
    path = request.head.path.removesuffix(b"/").removesuffix(request.endpoint.route.encode())
    request.head = request.head.with_target(path + CHAT_ROUTE.encode())
    request.endpoint = endpoint_of((request.endpoint.prefix + CHAT_ROUTE).encode("latin-1"), {})
    request.headers = [*without(request.headers, _NOT_FOR_A_CHAT), (b"accept-encoding", b"identity")]
    request.summary.wants_usage = request.is_translation = True
