"""The toy model server behind HTTP/1.1, with the two handovers and with the faults of the scenario."""

import asyncio
import itertools
import math
from dataclasses import dataclass

import httptools
from msgspec import DecodeError, json
from msgspec.structs import asdict

from testbed.author import CHAT, LLAMA_CPP, MESSAGES, RESPONSES, SGLANG, Author, Reply
from testbed.author.writers import CRASH as CRASH_MESSAGE
from tests.worker_simulation.clients import NUMBER_HEADER
from tests.worker_simulation.scenario import (
    ABORT,
    BROKEN,
    BUSY,
    CRASH,
    CROWDED,
    DRAIN,
    DROP,
    EARLY_END,
    ERROR,
    NO_CREDIT,
    NOT_FETCHED,
    OF_PROVIDERS,
    RATE_LIMITED,
    REJECTED,
    SILENCE,
    STALE,
    WRONG_KEY,
    Fault,
)

PREFILL_S = 0.04
DRAINED_GAP_S = 0.06  # The sweep must find the stream still open.
MAX_TRIES = 200  # For one client. Past these it gets no answer, so that a run with a loop soon ends.
LAST_CHUNK = b"0\r\n\r\n"
_ERRORS = {BUSY: "The server is busy", BROKEN: CRASH_MESSAGE, REJECTED: "A field has a bad value"}
ACCOUNT = "org-of-the-company"  # A provider names it in its errors, and no client may learn it.
_ERRORS_OF_PROVIDERS = {
    RATE_LIMITED: (429, "rate_limit_exceeded", "Rate limit reached"),
    NO_CREDIT: (429, "insufficient_quota", f"{ACCOUNT} has exceeded its quota"),
    WRONG_KEY: (401, "invalid_api_key", f"{ACCOUNT} has no such key"),
}
_PAUSES_S = (0.3, 1, 1, 30)  # The last is longer than the queue timer.
_PROMPTS = ("messages", "prompt")


@dataclass(eq=False)
class Visit:
    """One request that reached a replica."""

    replica: "Replica"
    at: float
    method: str
    target: str
    headers: dict
    document: dict | None  # None if its body is no JSON.
    client_had: bytes  # Of its answer, at that time.
    order: object = None  # Set if it makes the model run.
    is_leg: bool = False  # Its answer is meant for the client. The others are errands.
    fault: str = ""
    sent: bytes = b""  # The body of its answer, up to the fault.
    tokens: int = 0  # Of its whole answer.
    others_open: int = 0  # Runs of the model on that replica, at that time.
    ended_at: float = math.inf
    fetched_prompt: tuple | None = None
    is_translation: bool = False  # It is a chat in place of another API, which some server has lacked.
    pause_s: float = 0.0  # What its answer has asked for.

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def follows_content(self):
        """Whether its client already had an event, and not only comments that keep it waiting."""
        return b"{" in self.client_had

    def is_continuation_of(self, plan):
        """Says whether it has another prompt than the client's request, or is in another API."""
        if self.is_translation:
            return self.document["messages"][-1]["role"] == "assistant"
        own = plan.document
        return self.path != plan.route or any(self.document.get(key) != own.get(key) for key in _PROMPTS)


class Replica:
    def __init__(self, world, plan):
        self.world, self.plan, self.latency_s = world, plan, plan.latency_s
        options = asdict(plan.build)
        self.author = Author(options.pop("engine"), name=f"{plan.name}-{world.seed}-", **options)
        self.connections = []
        self.is_dead = self.is_drained = False
        self.kept = {}  # The prompts that it has computed for a decode replica, by their names.

    def accept(self):
        if self.is_dead:
            raise ConnectionRefusedError
        self.connections.append(connection := _Connection(self))
        return connection

    def die(self):
        self.is_dead, self.kept = True, {}
        self.world.note(self.plan.name, "dies")
        for connection in self.connections:
            connection.die()

    def open_runs(self):
        return sum(connection.is_running for connection in self.connections)


class _Connection(asyncio.Protocol):
    def __init__(self, replica):
        self._replica, self._world = replica, replica.world
        self._parser = httptools.HttpRequestParser(self)
        self._visit = self._timer = None
        self._is_reused = self._is_dead = False

    @property
    def is_running(self):
        """A close takes as long to come as a request does, so one that is on its way counts already."""
        return bool(self._visit and self._visit.order and not self.transport.peer.is_closing())

    @property
    def _may_lack_done(self):
        plan = self._replica.plan
        return plan.known_as or (plan.is_fallback and self._visit.is_translation)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        if self._visit and not self._visit.fault:
            self._note("loses its caller")
        self._end_visit()

    def die(self):
        """Resets the connection. A request that is on its way still comes, so that its loss is known."""
        if self._visit:
            self._visit.fault = self._visit.fault or CRASH
        self._end_visit()
        self._is_dead = True
        self.transport.reset_and_listen(4 * self._replica.latency_s)

    def on_message_begin(self):
        self._target, self._headers, self._body = b"", {}, b""

    def on_url(self, url):
        self._target += url

    def on_header(self, name, value):
        self._headers[name.lower()] = value

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        # The parser would wrap an exception, and so hide where it came from.
        self._world.loop.call_soon(self._begin, self._parser.get_method().decode())

    def _begin(self, method):
        replica = self._replica
        client = self._world.clients[int(self._headers.get(NUMBER_HEADER) or self._headers[b"x-request-id"])]
        try:
            document = json.decode(self._body)
        except DecodeError:
            document = None
        now, target = self._world.loop.now, self._target.decode()
        visit = Visit(replica, now, method, target, self._headers, document, client.body)
        visit.others_open = replica.open_runs()
        reply = replica.author.reply(method, visit.path, self._body)
        visit.order = order = reply.order
        visit.tokens = len(reply.steps) if order else 0
        is_probe = order and order.limit == 1 and not order.is_stream
        visit.is_leg = bool(order) and not is_probe and replica.plan.role != "prefill"
        fault = self._fault_for(client, visit)
        client.visits.append(visit)
        if visit.path == CHAT and client.plan.route in (MESSAGES, RESPONSES):
            visit.is_translation = any(each.replica.plan.build.is_chat_only for each in client.visits)
        self._note(f"gets for client {client.plan.number}: {method} {target} {self._body.decode()}")
        if len(client.visits) > MAX_TRIES:
            return
        if self._is_dead or self.transport.is_closing():
            visit.fault, visit.ended_at = CRASH if self._is_dead else "", now
            return
        self._visit = visit
        if fault and fault.kind == STALE:
            self._go_stale(fault)
        else:
            self._hand_over(reply, fault)

    def _fault_for(self, client, visit):
        plan, number = client.plan, sum(each.is_leg == visit.is_leg for each in client.visits)
        if visit.path in (MESSAGES, RESPONSES) and self._replica.plan.build.is_chat_only:
            return None
        if not visit.is_leg:
            return (
                Fault(plan.errand_fault[1]) if plan.errand_fault and plan.errand_fault[0] == number else None
            )
        fault = plan.faults[number] if number < len(plan.faults) else None
        has_tried_provider = any(each.is_leg and each.replica.plan.is_provider for each in client.visits)
        if self._replica.plan.is_provider and not has_tried_provider:
            fault = plan.provider_fault or fault
        if fault and fault.kind in (CRASH, DRAIN) and self._replica.plan.is_fallback:
            return None
        return None if fault and fault.kind == STALE and not self._is_reused else fault

    def _go_stale(self, fault):
        """Acts as if it had closed the idle connection just before the request came."""
        self._visit.fault = STALE
        self._note("has just closed that connection")
        if fault.where < 0.5:
            self.transport.abort()
        else:
            self.transport.peer.unsent_bytes = len(self._body)
            self.transport.close()

    # The handovers.

    def _hand_over(self, reply, fault):
        replica, document = self._replica, self._visit.document or {}
        transfer = document.get("kv_transfer_params") or {}
        if transfer.get("do_remote_prefill"):  # It frees the prompt, whether or not it serves the request.
            holder = self._world.replicas[transfer["remote_engine_id"]]
            self._visit.fetched_prompt = holder.kept.pop(transfer["remote_request_id"], None)
            if reply.order and not self._visit.fetched_prompt:
                self._visit.fault, reply = NOT_FETCHED, _error(500, "Internal server error")
        if not reply.order:
            self._answer(reply, fault)
        elif replica.author.engine == SGLANG and replica.plan.role != "both":
            self._meet(reply, fault, document.get("bootstrap_room"))
        elif transfer.get("do_remote_decode"):
            self._after(PREFILL_S, self._keep_prompt, reply, fault)
        else:
            self._answer(reply, fault)

    def _keep_prompt(self, reply, fault):
        name = reply.document["id"]
        if not fault:
            self._replica.kept[name] = reply.order.prompt
        where = {"remote_engine_id": self._replica.plan.name, "remote_request_id": name}
        reply.document["kv_transfer_params"] = {"do_remote_prefill": True, "remote_block_ids": [[1]], **where}
        self._answer(reply, fault)

    def _meet(self, reply, fault, room):
        """SGLang's decode replica waits in a room, until the prefill replica has put the prompt there."""
        rooms = self._world.rooms
        if room is None:
            self._visit.order = None
            self._answer(_error(400, "Disaggregated request received without bootstrap room id."), None)
        elif self._replica.plan.role == "prefill":
            self._after(PREFILL_S, self._fill_room, reply, fault, room)
        elif room in rooms:
            self._visit.fetched_prompt = rooms.pop(room)
            self._answer(reply, fault)
        else:
            self._after(PREFILL_S, self._meet, reply, fault, room)

    def _fill_room(self, reply, fault, room):
        if not fault:
            self._world.rooms[room] = reply.order.prompt
        self._answer(reply, fault)

    # The answer.

    def _answer(self, reply, fault):
        kind, gap_s = fault and fault.kind, self._replica.plan.event_gap_s
        frames = reply.frames()
        if kind in (ERROR, ABORT) and reply.order:
            tokens = int(fault.where * len(reply.steps))
            fails = reply.failed_frames(tokens) if reply.is_stream else None
            frames = reply.aborted_frames(tokens) if kind == ABORT else fails
        if frames is None:
            kind = BROKEN
        is_llama_leg = self._replica.plan.engine == LLAMA_CPP and self._visit.is_leg
        if kind == BROKEN and is_llama_leg and fault and fault.where < 0.5:
            kind = self._visit.fault = CROWDED
            reply = _error(500, "Context size has been exceeded.")
            frames = reply.frames()
        if kind in _ERRORS:
            reply = _error(int(kind), _ERRORS[kind])
            frames = reply.frames()
        if kind in OF_PROVIDERS:
            status, code, message = _ERRORS_OF_PROVIDERS[kind]
            reply = Reply(status, {"error": {"message": message, "type": code, "code": code}})
            frames = reply.frames()
        if kind == RATE_LIMITED:
            self._visit.pause_s = _PAUSES_S[int(fault.where * len(_PAUSES_S))]
        if kind == DRAIN:
            kind, gap_s = None, DRAINED_GAP_S
            self._world.loop.call_later(
                fault.where * DRAINED_GAP_S * len(frames), self._world.drain, self._replica
            )
        if kind in (ERROR, ABORT, *_ERRORS, *OF_PROVIDERS):
            self._visit.fault = kind
        if kind == EARLY_END and not reply.is_stream:
            kind = DROP  # It has a length, and so cannot end early in good form.
        length = sum(map(len, frames))
        if kind in (DROP, EARLY_END, SILENCE, CRASH):
            frames = _cut(frames, fault, may_keep_all=reply.is_stream)
        else:
            kind = None
        if kind == EARLY_END and self._may_lack_done and b'"finish_reason":"' in b"".join(frames):
            kind = DROP  # Else nothing could tell it from a whole answer of a server that sends no [DONE].
        pieces = _on_the_wire(reply, length, frames, self._world.dice, self._visit.pause_s)
        if kind and not frames and kind != EARLY_END and fault.where < 0.03:
            pieces = [(pieces[0][0][: round(fault.where * 2000)], b"")]  # It is cut in its head.
        if reply.is_stream and kind in (None, EARLY_END):
            pieces.append((LAST_CHUNK, b""))
        self._after(
            gap_s if reply.is_stream or not reply.order else 5 * gap_s, self._send, pieces, gap_s, kind
        )

    def _send(self, pieces, gap_s, ending):
        while pieces:
            data, content = pieces.pop(0)
            self.transport.write(data)
            self._visit.sent += content
            if pieces and gap_s:
                return self._after(gap_s, self._send, pieces, gap_s, ending)
        self._visit.fault = ending or self._visit.fault
        self._note(f"ends its answer: {self._visit.fault or 'whole'}, with {self._visit.sent[-150:]!r}")
        if ending == DROP:
            self._world.dice.choice([self.transport.close, self.transport.abort])()
        elif ending == CRASH:
            self._world.kill(self._replica)
        elif ending != SILENCE:
            self._is_reused = True
            self._end_visit()
        return None

    def _after(self, seconds, *call):
        self._timer = self._world.loop.call_later(seconds, *call)

    def _end_visit(self):
        if self._timer:
            self._timer.cancel()
        if self._visit:
            self._visit.ended_at, self._visit = self._world.loop.now, None

    def _note(self, text):
        self._world.note(self._replica.plan.name, text)


def _error(status, message):
    return Reply(status, {"error": {"message": message, "type": "server_error", "code": status}})


def _cut(frames, fault, *, may_keep_all):
    """Gives what comes before the fault. Each event is as likely to be hit as any other."""
    count, part = divmod(fault.where * (len(frames) + may_keep_all), 1)
    kept, rest = frames[: int(count)], frames[int(count) :]
    if not rest or fault.is_between_events:
        return kept
    half = rest[0][: -1 if part > 0.9 else int(part * len(rest[0]))]  # The last byte is worth more tries.
    return [*kept, half] if half else kept


def _on_the_wire(reply, length, frames, dice, pause_s):
    """Gives the pieces of an answer as they are written, each with the part of the body that it completes."""
    fields = "transfer-encoding: chunked" if reply.is_stream else f"content-length: {length}"
    if pause_s:
        fields += f"\r\nretry-after: {pause_s}" if pause_s >= 1 else f"\r\nretry-after-ms: {pause_s * 1000}"
    head = f"HTTP/1.1 {reply.status} X\r\ncontent-type: {reply.content_type}\r\n{fields}\r\n\r\n".encode()
    body = b"".join(frames)
    ends = set(itertools.accumulate(map(len, frames)))
    if body and dice.random() < 0.2:  # A proxy may cut the stream up in its own way.
        ends = {len(body), *(dice.randint(1, len(body)) for _ in frames)}
    parts = [body[start:end] for start, end in itertools.pairwise([0, *sorted(ends)])]
    framed = (b"%x\r\n%b\r\n" % (len(part), part) if reply.is_stream else part for part in parts)
    return [(head, b""), *zip(framed, parts, strict=True)]
