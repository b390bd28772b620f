"""A pool of mock prefill and decode replicas."""

from dataclasses import dataclass

from testbed.engines import MODEL, text_of
from testbed.engines.split import MockNixl, MockSplitSglang
from testbed.lab import Stack
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prose
from testbed.tenants import start
from testbed.waiting import eventually

TEXT = text_of(5)


def body_for(path=CHAT, text=None, **fields):
    text = text or prose(2000)
    turn = {"messages": [{"role": "user", "content": text}]}
    prompts = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}, MESSAGES: turn | {"max_tokens": 99}}
    return {"model": MODEL, **prompts.get(path, turn), **fields}


def streamed_text(answer):
    return "".join(choice["delta"].get("content", "") for each in answer.events for choice in each["choices"])


@dataclass
class Split:
    stack: Stack
    prefillers: list
    decoders: list

    def __post_init__(self):
        self.client, self.broker = self.stack.client(), self.stack.broker
        self.prefiller, self.decoder = self.prefillers[0], self.decoders[0]

    async def busy(self, engines):
        """Waits for one of them to run a request."""
        return await eventually(lambda: next((each for each in engines if each.running), None))


class Splitter:
    def __init__(self, lab):
        self._lab = lab
        self._engines = []

    async def start(self, engine, prefillers=1, decoders=1, *, pool=None, mock=None, ready=True, **config):
        """vLLM gets its roles from the configuration, and SGLang tells its own."""
        peers, entries, mock = {}, [], mock or {}
        for role in ["prefill"] * prefillers + ["decode"] * decoders:
            server = MockNixl(peers, **mock) if engine == "vllm" else MockSplitSglang(peers, role, **mock)
            self._engines.append(await server.start() if ready else server)
            entries.append({"url": server.url, "role": role if engine == "vllm" else "both"})
        pools = {"main": {"replicas": entries, "capacity": 2, **(pool or {})}}
        if ready:
            stack = await start(self._lab, pools=pools, **config)
            await stack.until_serving(*self._engines)
        else:
            self._lab.configure(pools=pools)
            broker, frontend = await self._lab.serve("--config", self._lab.config_file)
            stack = Stack(self._lab, broker, [frontend], self._lab.fleet)
        return Split(stack, self._engines[:prefillers], self._engines[prefillers:])

    async def audit(self):
        def held():
            return {each: (each.running, each.waiting, len(each.kept)) for each in self._engines}

        await eventually(held, equals=dict.fromkeys(self._engines, (0, 0, 0)))
        for each in self._engines:  # A room that is used twice crashes SGLang.
            rooms = [room for room in getattr(each, "rooms_seen", ()) if room is not None]
            assert len(rooms) == len(set(rooms))

    async def close(self):
        for each in self._engines:
            await each.close()
