"""Puts the toy model server behind scripted replicas, and cuts its streams where a test says."""

import asyncio
import itertools
import json

from msgspec.structs import replace

from testbed.author import CHAT, LLAMA_CPP, OLLAMA, SGLANG, VLLM, Author, Wish, read_answer, request_for
from testbed.posing import posing_as
from testbed.tenants import start
from testbed.waiting import eventually

MODELS = {engine: f"toy-on-{engine}" for engine in (VLLM, SGLANG, LLAMA_CPP, OLLAMA)}
"""Each engine has a model of its own, so that one capq can have a pool of each."""

LONG_TOKENS = 14


async def start_logging(lab, **config):
    """Starts capq with an access log. However many streams are cut, it retries and ejects no replica."""
    settings = {"defaults.health.eject_after": 1_000_000}
    return await start(lab, settings=settings | {"frontend.access_log": _log_file(lab)}, **config)


async def pool_of(lab, *engines, model=None, **settings):
    replicas = [await posing_as(lab, engine, model or MODELS[engines[0]]) for engine in engines]
    return {"replicas": replicas, "capacity": 4, **settings}


async def start_pairs(lab):
    """Starts capq before two replicas of each engine."""
    pools = {engine.replace(".", "-"): await pool_of(lab, engine, engine) for engine in MODELS}
    return await start_logging(lab, pools=pools)


def serving(author):
    """A script that answers as the author does."""

    def script(call):
        reply = _reply_to(call, author)
        if not reply.is_stream:
            return call.reply(reply.status, reply.document)
        call.begin(headers={"content-type": reply.content_type})
        call.write(b"".join(reply.frames()))
        return call.end()

    return script


def generating_with(script, author):
    """A script that leaves questions about tokens to the author, and only generations to another script."""
    return lambda call: (serving(author) if "tokenize" in call.path else script)(call)


class Story:
    """One request, and the answer that it gets when nothing goes wrong."""

    def __init__(self, route=CHAT, wish=None, engine=VLLM, *, fields=None, such_that=None, **habits):
        """It asks the first of some questions whose answer is long, and pleases `such_that`."""
        self.route, self.engine, self._habits = route, engine, habits
        self.has_reached_client = asyncio.Event()
        self._request_id = None  # Of the last time that it was told.
        for number in range(2000):
            question = f"How is loaf {number} made?"
            asked = replace(wish or Wish(), question=question, model=MODELS[engine], wants_usage=True)
            self.request = request_for(route, asked) | (fields or {})
            self._reply = self.author().reply("POST", route, json.dumps(self.request))
            self.steps = self._reply.steps
            self.uncut = self.read(b"".join(self._reply.frames()))
            is_long = len(self.steps) > min(asked.limit or LONG_TOKENS, 8 if asked.is_json else LONG_TOKENS)
            if is_long and (not such_that or such_that(self)):
                return
        raise LookupError("no question has such an answer")

    def author(self, **changes):
        """Makes a server like the one that begins the answer. Each that it makes draws the same numbers."""
        return Author(**{"engine": self.engine, "model": MODELS[self.engine]} | self._habits | changes)

    def cuts(self, where=lambda run: run.text):
        """Lists the numbers of tokens after which the run is unfinished, and `where` holds."""
        return [tokens for tokens, run in enumerate(self.steps[:-1]) if where(run)]

    def read(self, body):
        return read_answer(self.route, bytes(body), is_stream=self._reply.is_stream)

    def begin(self, call, tokens):
        """Sends the start of the answer, and returns the bytes that would finish it."""
        reply = _reply_to(call, self.author())
        return b"".join(reply.frames()[_send_start(call, reply, tokens) :])

    def dying(self, tokens):
        """A script for the first replica. So is `aborting`."""

        def script(call):
            self.begin(call, tokens)
            call.die()

        return script

    def aborting(self, tokens):
        async def script(call):
            reply, sent = _reply_to(call, self.author()), 0
            if reply.is_stream:
                sent = _send_start(call, reply, tokens)
                await (
                    self.has_reached_client.wait()
                )  # Any sooner, and the request would simply be sent again.
            else:
                call.begin(headers={"content-type": reply.content_type})
            call.write(b"".join(reply.aborted_frames(tokens)[sent:]))
            call.end()

        return script

    def stage(self, fleet, first, then=None):
        """Has the next request meet the script `first`, and all after it `then`: by default, an equal."""
        self.has_reached_client.clear()
        scripts = itertools.chain([first], itertools.repeat(then or serving(self.author(name="b"))))
        fleet.follow(lambda call: next(scripts)(call))

    async def tell(self, stack, first, then=None, *, query="", headers=None):
        """Sends the request, and returns what the client has in the end."""
        self.stage(stack.fleet, first, then)
        answer = await stack.client().send(self.request, path=self.route + query, headers=headers)
        return await self.outcome(answer)

    async def outcome(self, answer):
        assert (await answer.until_head()).status == 200
        self.has_reached_client.set()
        self._request_id = answer.headers["x-request-id"]
        return self.read((await answer.until_over()).body)

    async def why_not_resumed(self, stack):
        """Waits for the last request's line in the access log, and gives the reason there."""

        def find():
            file = _log_file(stack.lab)
            lines = file.read_text().split("\n")[:-1] if file.exists() else []
            return [json.loads(line) for line in lines if self._request_id in line]

        (line,) = await eventually(find)
        return line["not_resumed"]

    def assert_is_uncut(self, heard):
        assert vars(heard) | {"id": None} == vars(self.uncut) | {"id": None}

    def assert_is_possible(self, heard):
        """For a sampled request: one run of the model could have written this, and would count it so."""
        assert heard.is_whole and not heard.error, heard
        runs = self.author().runs_like(self.steps[0], heard.reasoning, heard.text, heard.calls)
        assert (heard.finish, heard.usage) in [(run.finish, run.usage) for run in runs], heard

    def assert_ends_in_error(self, heard):
        """The client has a start of the first run, and then its API's own error event."""
        assert heard.error and not (heard.is_whole or heard.finish or heard.is_garbled), heard
        assert heard.has_content and self.uncut.text.startswith(heard.text), heard


def _log_file(lab):
    return lab.directory / "access.jsonl"


def _reply_to(call, author):
    return author.reply(call.method, call.path, bytes(call.body))


def _send_start(call, reply, tokens):
    """Sends a stream's events for so many tokens, and returns how many there were."""
    pairs = zip(reply.frames(), reply.failed_frames(tokens), strict=False)
    frames = [frame for frame, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    call.begin(headers={"content-type": reply.content_type})
    call.write(b"".join(frames))
    return len(frames)
