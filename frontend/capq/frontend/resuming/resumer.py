"""Keeps what one stream needs to be resumed, and chooses the first way that applies."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from capq.admission.request import ClientRequest
from capq.apis.editing import load_leniently
from capq.apis.neutral import CALL, REASONING, TEXT, Inexpressible, Json, Part, Piece, Transcript
from capq.apis.readers import Reader
from capq.apis.translation import CHAT, TRANSLATIONS
from capq.apis.translation.translation import load_event
from capq.frontend.downstream.interface import Sink
from capq.frontend.resuming import fields
from capq.frontend.resuming.plan import CannotResume, ResumePlan, Way
from capq.frontend.resuming.proof import Prover, Witness
from capq.frontend.resuming.seams import seams
from capq.frontend.resuming.splice import Differs, Splice, model_in
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import PoolRoute, ReplicaInfo, Usage

MAX_TEXT_BYTES = 4 << 20


class Resumer:
    """The transcript of a stream that has begun, and the tries at giving its client the rest."""

    def __init__(self, request: ClientRequest, pool: PoolRoute, reader: Reader, first: ReplicaClient) -> None:
        """`reader` has read the stream's first leg, which ran on the replica `first`."""
        self.translation = TRANSLATIONS.get(request.endpoint.route, CHAT)
        self.pool = pool
        self.last_miss = ""  # Why the last try failed.
        self._request = request
        self._reader = reader
        self._engine, self._models = first.engine, first.info.models.keys()
        self._transcript = Transcript()
        self._fields: Json | None = None  # The request's, which are parsed only once the stream is cut.
        self._misses = 0  # Since the client last got anything.
        # The last that ran and missed, with its replica.
        self._last_plan: tuple[str, ResumePlan] | None = None
        self._events_written = 0
        self._obstacle = ""
        if pool.never_resumes:
            self._obstacle = "its pool does not resume"
        elif request.endpoint.route not in TRANSLATIONS or request.runs_in_background:
            self._obstacle = "capq does not resume its API, or a request in the background"
        elif reader.passed is None and not first.engine.name:
            self._obstacle = "it is sampled, and its engine is unknown"
        elif reader.passed is None:
            self._obstacle = "its body is too large, or its answer is no plain stream"

    def account(self) -> None:
        """Counts what it keeps in the bodies' budget, and lets go of all of it if it is of no use."""
        reader, transcript = self._reader, self._transcript
        if reader.passed is None:
            self._obstacle = self._obstacle or "one of its events is too large"
        try:
            for each in () if self._obstacle else reader.passed or ():
                if isinstance(each, Piece):
                    transcript.add(each)
                elif each != b"[DONE]":
                    transcript.first_event = transcript.first_event or each
                    for event in self.translation.read(load_event(each)):
                        transcript.add(event)
        except Inexpressible as obstacle:
            self._obstacle = str(obstacle)
        if transcript.size > MAX_TEXT_BYTES or not self._request.body.keep(transcript.size):
            self._obstacle = self._obstacle or "there was no room to keep its request and its text"
        reader.passed = None if self._obstacle else []
        if self._obstacle:
            self._transcript = Transcript()
            self._request.body.drop()

    def obstacle(self) -> str:
        """Says why no replica could resume the stream, if that is so."""
        self._reader.catch_up()
        self.account()
        if not self._obstacle:
            try:
                self._ways()
            except (CannotResume, Inexpressible) as obstacle:
                return str(obstacle)
        return self._obstacle

    def suits(self, info: ReplicaInfo) -> bool:
        """Says whether a replica's engine could resume it. Another engine has other defaults and tokens."""
        return info.engine == self._engine.name or self._possible_ways() != [Way.CONTINUE]

    def sure_way(self) -> Way | None:
        """Gives the way to resume that leaves nothing to chance, if there is one."""
        way = next(iter(self._possible_ways()), None)
        if way is Way.CONTINUE:
            untried = self._seams()[self._misses :]  # A prompt with none of the text would prove nothing.
            # A run that goes straight to a tool call is refused, and the next must start a word earlier.
            needed = untried if self._chat().get("tools") else untried[:1]
            return way if all(needed) and len(self._transcript.text_of(TEXT)) in untried else None
        return way if way is Way.BEGIN_AGAIN else None

    def is_still_sure(self, plan: ResumePlan) -> bool:
        """Says whether a plan's way leaves nothing to chance for the text as it has grown since."""
        if self.obstacle() or plan.way is not self.sure_way():
            return False
        return len(self._transcript.text_of(TEXT).encode()) < plan.full_at_bytes

    def usage_so_far(self) -> Usage:
        """Estimates the usage of an answer that has not ended, from its events."""
        answer = self._reader.answer
        return answer.usage._replace(output_tokens=answer.content_events + self._events_written)

    async def plan(self, body: bytes, witness: Witness) -> ResumePlan:
        """Plans the next try, from the request as this replica would get it afresh. Raises CannotResume."""
        try:
            ways, request, endpoint = self._ways(), load_leniently(body), self._request.endpoint
            # llama.cpp answers for any name, and its responses name their model only at their end.
            model = model_in(load_event(self._transcript.first_event))
            if (self._models & {model} if model else self._models) - witness.replica.info.models.keys():
                raise CannotResume("the other replica does not list its model")
            may_store = endpoint.dialect.stores_answers and request.get("store") is not False
            if may_store and witness.replica.is_provider:
                raise CannotResume("its provider would have stored it, since `store` is not false")
            if may_store and witness.replica.engine is not self._engine:
                raise CannotResume("another engine cannot show whether its own would have stored it")
            if may_store and await witness.stores(endpoint.route, request):
                raise CannotResume("its engine would have stored it, since `store` is not false")
            if ways[0] is Way.CONTINUE:
                try:
                    return await self._plan_to_continue(request, witness)
                except (CannotResume, Inexpressible):
                    if len(ways) == 1:
                        raise
        except Inexpressible as obstacle:
            raise CannotResume(str(obstacle)) from None
        return ResumePlan(ways[-1], body, self._all_that_client_has())

    def splice(self, plan: ResumePlan, sink: Sink, on_miss: Callable[[], None]) -> Splice:
        transcript, reader = self._transcript, self._reader
        writer = self.translation.writer(transcript, reader.last_event, self._fields or {})

        def send(events: bytes, is_last: bool) -> None:
            if is_last:
                sink.end(events)
            elif events:
                reader.last_event, self._misses, self.last_miss = events, 0, ""
                self._events_written += 1
                sink.data(events)

        read = (CHAT if plan.way is Way.CONTINUE else self.translation).read
        return Splice(plan, read, writer, model_in(load_event(transcript.first_event)), send, on_miss)

    def missed(self, splice: Splice, url: str) -> bool:
        """Notes a try that has failed, and says whether another on the same replica could do better."""
        self.last_miss, is_chance = str(splice.miss), isinstance(splice.miss, Differs)
        if splice.has_written or (is_chance and splice.plan.way is Way.REPLAY):
            self._obstacle = self.last_miss
        elif splice.plan.way is Way.CONTINUE and (is_chance or Way.REPLAY in self._possible_ways()):
            self._misses = splice.plan.attempt + 1 if is_chance else len(self._seams())
            self._last_plan = url, splice.plan
            return True
        return False

    def _ways(self) -> list[Way]:
        """Lists the ways that the request and the transcript allow. With none, it raises the reason."""
        if self._obstacle:
            raise CannotResume(self._obstacle)
        request, parts = self._parsed(), self._transcript.parts
        if not parts:
            raise CannotResume("it was cut in its opening")
        if all(part.kind is REASONING for part in parts):
            return [Way.BEGIN_AGAIN]
        replay = [Way.REPLAY] if fields.is_deterministic(request) else []
        try:
            if any(part.kind is CALL for part in parts):
                raise CannotResume("it is sampled, and has begun a tool call")
            kinds = [part.kind for part in parts if part.text]
            if kinds not in ([TEXT], [REASONING, TEXT], [REASONING, REASONING, TEXT]):
                raise CannotResume("it is sampled, and has several blocks of text")
            if not (continuing := self._engine.continuing):
                raise CannotResume("it is sampled, and its engine cannot continue a text")
            fields.check_lasting(self._chat(), continuing.lasting_fields)
            if self._misses >= len(self._seams()):
                raise Differs
        except (CannotResume, Inexpressible):
            if not replay:
                raise
            return replay
        return [Way.CONTINUE, *replay]

    def _possible_ways(self) -> list[Way]:
        with suppress(CannotResume, Inexpressible):
            return self._ways()
        return []

    def _parsed(self) -> Json:
        if self._fields is None:
            if not self._request.summary.is_json or self._request.encoding:
                raise CannotResume("its body is compressed, or no JSON object")
            try:
                self._fields = load_leniently(self._request.body.peek())
            except (ValueError, RecursionError):
                raise CannotResume(
                    "its body has a number that is too long, or is nested too deeply"
                ) from None
        return self._fields

    def _chat(self) -> Json:
        assert self._engine.continuing
        return self.translation.to_chat(self._parsed(), self._engine.continuing.styles[0]).fields

    def _seams(self) -> list[int]:
        chat, text = self._chat(), self._transcript.text_of(TEXT)
        return seams(text, fields.stop_strings(chat), is_greedy=fields.is_greedy(chat))

    def _all_that_client_has(self) -> tuple[Part | Piece, ...]:
        events: list[Part | Piece] = []
        for part in self._transcript.parts:
            events += [part] if part.kind is CALL else []
            events += [Piece(part.kind, part.text.decode())] if part.text else []
        return tuple(events)

    async def _plan_to_continue(self, request: Json, witness: Witness) -> ResumePlan:
        continuing, translation, url = self._engine.continuing, self.translation, witness.replica.info.url
        if not continuing or witness.replica.engine is not self._engine:
            raise CannotResume("the other replica has another engine")
        # Of several thoughts, all but the last were broken off before the answer began again.
        thoughts = [part.text.decode() for part in self._transcript.parts if part.kind is REASONING]
        reasoning, text = "".join(thoughts[-1:]), self._transcript.text_of(TEXT)
        all_seams, (last_url, last) = self._seams(), self._last_plan or ("", None)
        untried = all_seams[self._misses :]
        if self._misses and last and (last_url, all_seams[last.attempt]) == (url, untried[0]):
            return replace(last, attempt=self._misses)  # Only the draw is new.
        prompt_tokens, endpoint = self._reader.answer.usage.prompt_tokens, self._request.endpoint
        if translation.limit and not prompt_tokens:
            question = request | {translation.limit: 1}
            prompt_tokens = await witness.count_prompt(endpoint.route, endpoint.dialect, question) or -1
        prover = Prover(witness, continuing)
        await prover.translate(request, translation, prompt_tokens)
        await prover.check_defaults()
        default_limit = None if "messages" in prover.chat.fields else continuing.completion_tokens
        obstacle = CannotResume("its text has reached its limit")
        for seam in dict.fromkeys(untried):
            try:
                extension = await prover.extend(reasoning, text, seam)
            except CannotResume as refusal:
                obstacle = refusal
                continue
            if chat := fields.with_less_to_write(extension.fields, extension.kept_tokens, default_limit):
                body = json.dumps(chat | {"stream": True, "stream_options": {"include_usage": True}}).encode()
                # Even an empty piece makes the run begin with text, so no tool parser can have taken that.
                expected = (Piece(TEXT, text[seam:]),) if seam < len(text) or chat.get("tools") else ()
                attempt = all_seams.index(seam, self._misses)
                full_at = len(text[:seam].encode()) + fields.tokens_left(chat)
                return ResumePlan(
                    Way.CONTINUE, body, expected, *extension[1:], prover.chat.tools, attempt, full_at
                )
        raise obstacle
