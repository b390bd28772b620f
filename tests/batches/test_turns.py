"""Which model's lines a batch opens. The clock and the exchanges are the test's own."""

import asyncio
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import pytest

from capq.apis.dialect import PLAIN
from capq.apis.errors import HttpError
from capq.batches import attempt, feeder
from capq.batches.layout import Progress
from capq.batches.prepare import WorkLeft
from testbed.prompts import CHAT

pytestmark = pytest.mark.anyio

LIMITED = HttpError(429, "rate_limited", "slow down")


class Call:
    """Stands in for a line's exchange. It queues until the test does something with it."""

    def __init__(self, services, client, request, shape_error=None):
        self.has_slot = self.has_failed_run = False
        self._calls, self._client, self._shape_error = services.calls, client, shape_error

    def begin_line(self, tenant, key_id, body):
        self.model = body.decode()
        self._calls.append(self)

    def client_gone(self):
        self._calls.remove(self)

    def hang(self):
        self.has_slot = True

    def queue(self): ...

    def answer(self):
        self._end(attempt.Head(200, []), b"{}")

    def relay_429(self):
        self._end(*PLAIN.error_answer(LIMITED))

    def refuse(self, error=LIMITED):
        if self._shape_error:
            self._shape_error(error)
        self._end(*PLAIN.error_answer(error))

    def refuse_for_provider(self):
        self.refuse(HttpError(429, "provider_limited", "it has asked for a pause"))

    def refuse_as_down(self):
        self.refuse(HttpError(503, "no_replicas", "all are down"))

    def _end(self, head, body):
        self._client.start(head)
        self._client.end(body)


class Stage:
    """Feeds a batch in which each letter of `models` is a line for that model."""

    def __init__(self, monkeypatch, models, size):
        self.now, self.calls, self.done, self.opened = 0, [], [], []
        self._models, self._size = models, size
        monkeypatch.setattr(feeder, "monotonic", lambda: self.now)
        monkeypatch.setattr(feeder, "FIRST_PAUSE_S", 3600)
        monkeypatch.setattr(attempt, "Exchange", Call)
        admission = SimpleNamespace(driver=SimpleNamespace(session=None))
        services = SimpleNamespace(admission=admission, root_path=b"", calls=self.calls)
        batch = SimpleNamespace(id="batch_1", path="", tenant="", key_id="", prefix="", endpoint=CHAT)
        left = [list(indexes) for _, indexes in groupby(range(len(models)), models.__getitem__)]
        work = WorkLeft(Progress(), left, [size * n for n in range(len(models) + 1)])
        self.feeder = feeder.Feeder(services, None, self, batch, work, lambda r: self.done.append(r.index))

    async def run(self, read, store, folder, start, end):
        """Stands in for the threads that read a line."""
        self.opened.append(model := self._models[start // self._size])
        return b'"id"\n' + model.encode()

    async def play(self, seconds, **scripts):
        for _ in range(seconds):
            self.feeder.top_up(1)
            await asyncio.sleep(0)
            for call in self.calls.copy():
                scripts.get(call.model, Call.queue)(call)
            await asyncio.sleep(0)
            self.now += 1


@pytest.fixture
async def stage_of(monkeypatch):
    stages = []

    def stage_of(models, size=100):
        stages.append(Stage(monkeypatch, models, size))
        return stages[-1]

    yield stage_of
    for stage in stages:
        stage.feeder.stop()
    await asyncio.sleep(0)


@pytest.mark.parametrize("size", [100, 2_400_000])
@pytest.mark.parametrize("count", [31, 34, 3000])
@pytest.mark.parametrize(
    "fault", [Call.relay_429, Call.refuse_for_provider, Call.refuse_as_down, Call.hang, Call.queue]
)
async def test_a_model_without_results_lets_the_next_go_ahead(stage_of, fault, count, size):
    stage = stage_of("a" * count + "b" * 100, size)

    await stage.play(30, a=fault, b=Call.answer)

    assert sorted(stage.done) == list(range(count, count + 100))
    assert stage.opened.count("a") * size <= feeder.MAX_OPEN_BYTES + size


async def test_models_that_stall_take_no_more_with_each_turn_and_lose_no_line(stage_of):
    stage = stage_of("".join(model * 40 for model in "abcdefgh"), size := 2_400_000)

    await stage.play(500)
    assert set(stage.opened) == set("abcdefgh")
    assert len(stage.opened) * size <= feeder.MAX_OPEN_BYTES + 8 * size

    await stage.play(100, **dict.fromkeys("abcdefgh", Call.answer))
    assert stage.feeder.is_done and sorted(stage.done) == list(range(320))


async def test_a_tenants_own_limit_holds_the_whole_batch(stage_of):
    stage = stage_of("a" * 100 + "b" * 100)

    await stage.play(100, a=Call.refuse, b=Call.answer)

    assert Counter(stage.opened) == {"a": feeder.MAX_WAITING}


async def test_long_answers_end_only_the_first_turns(stage_of):
    stage = stage_of("a" * 320 + "b" * 320 + "c" * 320)

    while not stage.feeder.is_done:
        await stage.play(60)
        await stage.play(1, **dict.fromkeys("abc", Call.answer))

    assert len(list(groupby(stage.opened))) <= 6
