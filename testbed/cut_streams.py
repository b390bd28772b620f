"""Holds streams of the official SDKs on a real engine, each at another point of its answer, and cuts them."""

import asyncio
import contextlib
import json
import re
from collections import defaultdict
from typing import NamedTuple

from testbed.sdks import PATIENCE_S, Question, Said, Sdks
from testbed.sockets import LOOPBACK, close_server
from testbed.waiting import eventually

_HEADER = re.compile(rb"(?im)^(content-length|x-stream): (\S+)")
_REASONING = rb'"(?:reasoning|reasoning_content|thinking)": ?"|reasoning_text\.delta'
_CONTENT_EVENT = re.compile(
    rb'(?m)^(?!.*\.(?:added|done)")(?:data: |\{).*?'
    rb'"(?:content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json|response)": ?'
    rb'("(?:[^"\\\n]|\\.)+").*\n'
)


class Run(NamedTuple):
    """A streamed request that an engine got, and all that it answered."""

    request: dict
    answer: bytearray

    @property
    def events(self):
        """Those with content. The last of a response has all of it again."""
        return [event for event in _CONTENT_EVENT.finditer(self.answer) if b'"output":' not in event[0]]

    @property
    def text(self):
        return "".join(json.loads(event[1]) for event in self.events)


class Tap:
    """A relay before an engine, and so a replica to capq. It notes the runs of each `x-stream`.

    For a stream in `cuts`, it passes that many events with content and a part of the next, and then waits.
    """

    def __init__(self, engine):
        self.engine = engine
        self.runs = defaultdict(list)
        self.cuts = {}
        self.held = set()
        self._links = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._link, LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        await self.die()

    async def die(self):
        for link in self._links:
            link.cancel()
        await close_server(self._server)

    async def _link(self, near_reader, near_writer):
        self._links.add(asyncio.current_task())
        name = run = None

        async def upload():
            nonlocal name, run
            with contextlib.suppress(OSError, EOFError), contextlib.closing(far_writer):
                while head := await near_reader.readuntil(b"\r\n\r\n"):
                    headers = {key.lower(): value.decode() for key, value in _HEADER.findall(head)}
                    body = await near_reader.readexactly(int(headers.get(b"content-length", 0)))
                    name, run = headers.get(b"x-stream"), None
                    if name and body and (request := json.loads(body)).get("stream", b" /api/" in head):
                        self.runs[name].append(run := Run(request, bytearray()))
                    far_writer.write(head + body)

        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(near_writer):
            far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self.engine.port.number)
            self._links.add(uploading := asyncio.create_task(upload()))
            while data := await far_reader.read(1 << 16):
                if run:
                    start = len(run.answer)
                    run.answer.extend(data)
                    if name in self.cuts and (rest := run.events[self.cuts[name] :]):
                        near_writer.write(run.answer[start : _inside(rest[0])])
                        self.held.add(name)
                        await uploading
                near_writer.write(data)


def _inside(event):
    """Gives a point inside an event, and inside a character if it has one of several bytes."""
    character = re.search(rb"[\xc2-\xf4]", event[0])
    return event.start() + (character.end() if character else len(event[0]) // 2)


class Cut(NamedTuple):
    api: str
    question: Question
    after_events: int
    uncut: Said
    resumed: Said | None  # None if it ended in an error.
    not_resumed: str
    runs: list  # The uncut one, the one that was cut, and each try at resuming.

    @property
    def way(self):
        _, first, *_, last = self.runs
        if last.request != first.request:
            return "continued"
        has_only_reasoning = all(re.search(_REASONING, each[0]) for each in first.events[: self.after_events])
        return "begun again" if has_only_reasoning else "replayed"


async def cut_and_resume(lab, victim, survivor, asked, count, kill=None):
    """Cuts `count` streams, which take turns among the `asked` pairs of an API and a question.

    Their points are spread over each answer. `kill` ends the victim, which may also be the survivor if there
    is none. A sampled answer that ends before its point is left out.
    """
    log = lab.directory / f"access-{lab.port().number}.jsonl"
    async with Tap(victim) as first, Tap(survivor) as second:
        broker, frontend = await lab.serve(first.url, second.url, "--capacity", count, "--access-log", log)
        for replica in (first, second):
            await eventually(lambda each=replica: broker.state_of(each), equals="UP", timeout=PATIENCE_S)
        async with contextlib.aclosing(Sdks(frontend.url)) as sdks:

            def ask(number, name):
                headers = {"x-stream": name, "x-request-id": name}
                return asyncio.create_task(sdks.ask(*asked[number % len(asked)], headers))

            await broker.call("SetReplica", url=first.url, drained=True)
            uncut = [await ask(number, f"uncut-{number}") for number in range(len(asked))]
            uncut_runs = [second.runs[f"uncut-{number}"][0] for number in range(len(asked))]
            for number in range(count):
                events = len(uncut_runs[number % len(asked)].events)
                first.cuts[f"cut-{number}"] = 1 + (events - 1) * number // count
            await broker.call("SetReplica", url=first.url, drained=False)
            await broker.call("SetReplica", url=second.url, drained=True)
            asking = {name: ask(number, name) for number, name in enumerate(first.cuts)}
            await eventually(
                lambda: all(name in first.held or task.done() for name, task in asking.items()),
                timeout=PATIENCE_S,
            )
            await broker.call("SetReplica", url=second.url, drained=False)
            if kill:
                kill()
            await first.die()
            resumed = await asyncio.gather(*asking.values())
    await eventually(lambda: log.read_text().count("\n"), equals=len(asked) + count)
    records = {record["request_id"]: record for record in map(json.loads, log.read_text().splitlines())}
    cuts = []
    for number, (name, point) in enumerate(first.cuts.items()):
        turn, why = number % len(asked), records[name].get("not_resumed") or ""
        runs = [uncut_runs[turn], *first.runs[name], *second.runs[name]]
        if name in first.held:
            cuts.append(Cut(*asked[turn], point, uncut[turn], resumed[number], why, runs))
    return cuts
