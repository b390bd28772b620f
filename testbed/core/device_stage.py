"""A broker core whose models take turns on devices, with engines and clients that act in virtual time."""

import heapq
import itertools
import math
from dataclasses import dataclass

from capq.broker.core import ActionKind, SleepState
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts, EngineLoad, model_card
from capq.protocol.enums import Outcome
from capq.protocol.messages import PRIORITIES, Acquire, FirstToken, Grant, Refusal, Release
from capq.sim.core_driver import CoreDriver

WAKE_S, SLEEP_S, LOAD_S = 3.0, 1.0, 3.0
SWAP_S = WAKE_S + SLEEP_S


@dataclass(eq=False)
class Call:
    lease: int
    model: str
    tenant: str
    takes_s: float
    asked_at: float
    then: object  # It is called when the request has been served.
    granted_at: float = math.inf
    ended_at: float = math.inf
    url: str = ""
    refusal: Refusal | None = None

    @property
    def waited_s(self):
        return self.granted_at - self.asked_at


class ClientStage(CoreDriver):
    """One pool, and one session whose clients ask for models."""

    def __init__(self, pool, tenants=None):
        super().__init__({"p": pool})
        self.core.configure_tenants({n: TenantConfig(**each) for n, each in (tenants or {}).items()}, 0.0)
        self.calls = []
        self._stopped = set()
        self._timers, self._order = [], itertools.count()
        self.link = None  # The Hello flushes.
        self.link = self.connect("s")

    def ask(self, model, takes_s=1.0, *, tenant="", priority="normal", then=lambda: None, **fields):
        self.calls.append(call := Call(len(self.calls), model, tenant, takes_s, self.now, then))
        fields |= {"model": model, "tenant": tenant, "priority": PRIORITIES[priority], "streaming": True}
        self.send(self.link, Acquire(call.lease, "p", **fields))
        return call

    def cancel(self, call):
        self.send(self.link, Release(call.lease))

    def flood(self, model, clients=8, *, pause_s=0.0, **fields):
        """Starts clients that each ask again after their answer, until `stop`."""

        def ask():
            if model not in self._stopped:
                self.ask(model, then=lambda: self.later(pause_s, ask), **fields)

        for _ in range(clients):
            ask()

    def stop(self, model):
        self._stopped.add(model)

    def served(self, **fields):
        ended = [call for call in self.calls if call.ended_at < math.inf]
        return [call for call in ended if all(getattr(call, name) == fields[name] for name in fields)]

    def longest_wait_s(self):
        return max(min(call.granted_at, self.now) - call.asked_at for call in self.calls)

    def running(self, **fields):
        running = [call for call in self.calls if call.url and call.ended_at == math.inf]
        return [call for call in running if all(getattr(call, name) == fields[name] for name in fields)]

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action, arguments))

    def wait(self, seconds):
        end = self.now + seconds
        while (at := min(self.wake_at, self._timers[0][0] if self._timers else end)) < end:
            self.now = max(self.now, at)
            if self._timers and self._timers[0][0] <= at:
                _, _, action, arguments = heapq.heappop(self._timers)
                action(*arguments)
                self.flush()
            else:
                self.tick([self.link])
        self.now = end

    def flush(self):
        super().flush()
        for message in self.inboxes.pop(self.link, ()):
            if type(message) is Refusal:
                self.calls[message.lease].refusal = message
            elif type(message) is Grant:
                call = self.calls[message.lease]
                first_token_s = self.start(call.model, message.replica)
                call.url, call.granted_at = message.replica, self.now
                self.later(first_token_s, self.send, self.link, FirstToken(call.lease, first_token_s))
                self.later(first_token_s + call.takes_s, self._end, call)

    def start(self, model, url):
        """Gives a request to its engine, and returns the time to its first token."""
        raise NotImplementedError

    def _end(self, call):
        call.ended_at = self.now
        self.send(self.link, Release(call.lease, Outcome.SERVED, prompt_tokens=100, output_tokens=100))
        call.then()


def url_of(model, device="gpu0"):
    return f"http://{model}.{device}"


class DeviceStage(ClientStage):
    """Each device has a replica of each model, which is named by a letter. The first one starts awake.

    Raises AssertionError if a request meets a sleeper or a sleep, or if a wake finds its device taken.
    """

    def __init__(self, tenants=None, *, tells=True, **devices):
        self.devices = {url_of(model, device): device for device in devices for model in devices[device]}
        self.awake = {url_of(models[0], device) for device, models in devices.items()}
        self.failing, self.sleepless = set(), set()  # The URLs that do not wake, and that cannot sleep.
        self.log = []  # The time, kind and URL of each sleep and wake that was needed.
        self._tells = tells
        super().__init__(self._pool(self.devices), tenants)
        self.configure(self.devices)
        self.wait(0.5)

    def configure(self, devices):
        self.core.configure({"p": self._pool(devices)}, self.now)
        for url in devices:
            models = model_card(url.removeprefix("http://")[0], "vllm")
            self.bring_up(url, EngineFacts("vllm", models=models, lists_models=True))
        self.flush()

    def changes(self):
        return [f"{kind.name.lower()} {url.removeprefix('http://')[0]}" for _, kind, url in self.log]

    def start(self, model, url):
        assert url in self.awake
        return 0.0

    def flush(self):
        super().flush()
        while self.actions:
            self._act(self.actions.pop(0))

    def _pool(self, devices):
        return PoolConfig(
            replicas=[{"url": url, "device": name} for url, name in devices.items()], capacity=4
        )

    def _act(self, action):
        url, found, takes_s = action.url, SleepState.ASLEEP, 0.0
        if action.kind is ActionKind.WAKE:
            assert not [each for each in self.awake - {url} if self.devices[each] == self.devices[url]]
            found, takes_s = SleepState.UNKNOWN if url in self.failing else SleepState.AWAKE, WAKE_S
        elif url in self.sleepless:
            found = SleepState.SLEEPLESS
        elif action.kind is ActionKind.LOOK and not self._tells:
            found = SleepState.UNSURE
        elif action.kind is ActionKind.LOOK:
            found = SleepState.AWAKE if url in self.awake else SleepState.ASLEEP
        elif url in self.awake:
            assert not self.running(url=url)
            takes_s = SLEEP_S
        if takes_s:
            self.log.append((self.now, action.kind, url))
        self.later(takes_s, self._acted, action, found, takes_s)

    def _acted(self, action, found, took_s):
        if took_s:
            (self.awake.add if found is SleepState.AWAKE else self.awake.discard)(action.url)
        cause = "it lacks a flag" if found is SleepState.SLEEPLESS else "it is out of memory"
        self.core.acted(action, found, cause, took_s, self.now)


class LoaderStage(ClientStage):
    """One replica that loads the models a, b and c on demand, and evicts the stalest to make room."""

    URL = "http://loader"

    def __init__(self, engine, fits):
        super().__init__(PoolConfig(replicas=[{"url": self.URL, "capacity": 4}]))
        self.fits = fits
        self.loaded = {}  # When each is ready, the stalest first.
        self.loads = self.cut_answers = 0
        most_loaded = fits if engine == "llama.cpp" else 0  # Ollama does not tell.
        models = dict.fromkeys("abc", "{}")
        facts = EngineFacts(engine, models=models, runs_models_apart=True, most_loaded=most_loaded)
        self.bring_up(self.URL, facts)
        self._read()

    def start(self, model, url):
        if model not in self.loaded:
            self.loads += 1
            while len(self.loaded) >= self.fits:
                del self.loaded[stalest := next(iter(self.loaded))]
                self.cut_answers += len(self.running(model=stalest))
        self.loaded[model] = self.loaded.pop(model, self.now + LOAD_S)
        return max(0.0, self.loaded[model] - self.now)

    def _read(self):
        ready = frozenset(model for model, at in self.loaded.items() if at <= self.now)
        self.core.load_read(self.URL, EngineLoad("/api/ps", loaded_models=ready), self.now)
        self.later(1.0, self._read)
