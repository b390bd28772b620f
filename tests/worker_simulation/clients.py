"""A client that sends one request on a connection of its own, and keeps all that comes back."""

import asyncio
import math

import httptools
from msgspec import json

from tests.worker_simulation.loop import connect

LATENCY_S = 0.001
STALL_S = 0.8
NUMBER_HEADER = b"x-client"  # Replicas tell by it on whose behalf they are called. No provider gets it.
SECRET = "secret-of-the-client"
# What SDKs say of their timeouts, and the seconds that this means. These clients never run into them.
SDK_TIMEOUTS = [
    ({}, math.inf),
    ({"x-stainless-read-timeout": "600.0"}, 600),
    ({"x-stainless-timeout": "NOT_GIVEN", "x-stainless-read-timeout": "900"}, 900),
    ({"x-stainless-timeout": "1200"}, 1200),
    ({"x-stainless-timeout": "None"}, math.inf),
    ({"x-stainless-read-timeout": "nan"}, math.inf),
    ({"x-stainless-read-timeout": "-1"}, math.inf),
]


class Client(asyncio.Protocol):
    def __init__(self, world, plan):
        self.plan = plan
        self.status, self.headers, self.body = 0, {}, b""
        self.is_complete = False  # The answer has ended as HTTP requires.
        self.has_left = self.has_overflowed = False
        self.was_refused_last = False  # The broker has refused the lease that followed a preemption.
        self.refusals_for_budget = []
        self.preemptions = []  # The leases that were asked back.
        self.sent_at = self.ended_at = math.inf
        self.visits = []  # What the replicas got on its behalf.
        self.acquires = []  # What the broker was asked on its behalf, and when.
        self.grants = []  # The slots that it got, and when.
        self._sdk_headers, self.timeout_s = SDK_TIMEOUTS[(world.seed + plan.number) % len(SDK_TIMEOUTS)]
        self.done = world.loop.create_future()
        self._world, self._loop = world, world.loop
        self._parser = httptools.HttpResponseParser(self)
        self._stalls_after_bytes = plan.stalls_after_bytes

    def start(self):
        plan, loop = self.plan, self._loop
        body = json.encode(plan.document)
        headers = {NUMBER_HEADER.decode(): plan.number, "content-type": "application/json"}
        headers["authorization"] = f"Bearer {plan.tenant.key if plan.tenant else SECRET}"
        headers["cookie"] = SECRET
        if plan.session:
            headers["x-claude-code-session-id"] = plan.session
        if plan.is_batch:
            headers["x-capq-priority"] = "batch"
        if plan.deadline_s:
            headers["x-capq-deadline-ms"] = round(plan.deadline_s * 1000)
        headers |= {"x-request-id": plan.number, **self._sdk_headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"POST {plan.route}{plan.query} HTTP/1.1\r\nhost: capq\r\n{lines}content-length: {len(body)}"
        self.sent_at = loop.now
        self._transport = connect(loop, self, loop.new_server_protocol(), LATENCY_S)
        self._transport.write(head.encode() + b"\r\n\r\n" + body)
        self._note("sends its request")
        if plan.leaves_after_s is not None:
            loop.call_later(plan.leaves_after_s, self._leave)

    def data_received(self, data):
        self._note(f"gets {data!r}" if self.status else "gets the head")
        self._parser.feed_data(data)
        if self._stalls_after_bytes is not None and len(self.body) >= self._stalls_after_bytes:
            self._stalls_after_bytes = None
            self._transport.pause_reading()
            self._loop.call_later(STALL_S, self._transport.resume_reading)

    def connection_lost(self, error):
        self._note(f"is done: status {self.status}, {'complete' if self.is_complete else 'broken off'}")
        self.ended_at = self._loop.now
        self.done.set_result(None)

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_headers_complete(self):
        self.status = self._parser.get_status_code()

    def on_body(self, data):
        if not self.body:
            self._note(f"gets {data!r}")
        self.body += data

    def on_message_complete(self):
        self.is_complete = True
        self._transport.close()

    def _leave(self):
        if not self._transport.is_closing():
            self.has_left = True
            self._note("leaves")
            self._transport.abort()

    def _note(self, text):
        self._world.note(f"client {self.plan.number}", text)
