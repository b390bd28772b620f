"""What operators see of models that take turns on a device."""

import io

import pytest
from playwright.async_api import expect
from rich.console import Console

from capq.broker.core import ActionKind, SleepState
from capq.broker.observe.autoscaling import SAMPLES
from capq.broker.observe.metrics import metrics_text
from capq.cli import status_view
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts, EngineLoad, Room
from testbed.core.observed import Observed
from testbed.core.stage import POOL, A, B
from testbed.waiting import PATIENCE_S

pytestmark = pytest.mark.anyio

WAKE_S = 3.0
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=PATIENCE_S * 1000)


class Sharing(Observed):
    """A has the model `a` and the device. B has `b`, and sleeps. Each is in a pool of its own if `apart`."""

    def __init__(self, device="gpu0", *, apart=False, obstacle=""):
        super().__init__({A: 4, B: 4})
        self._awake, self._obstacle = {A}, obstacle
        first, second = ({"url": url, "capacity": 4, "device": device} for url in (A, B))
        pools = {POOL: [first], "other": [second]} if apart else {POOL: [first, second]}
        self.core.configure({name: PoolConfig(replicas=each) for name, each in pools.items()}, self.now)
        for url, model in ((A, "a"), (B, "b")):
            self.bring_up(url, EngineFacts("vllm", models={model: "{}"}))
        self.wait(0.2)
        self.act()

    def act(self, *, until=None):
        """Carries out the core's actions, up to one of that kind."""
        while self.actions and self.actions[0].kind is not until:
            action = self.actions.pop(0)
            took_s = WAKE_S if action.kind is ActionKind.WAKE else 0.0
            self.wait(took_s)
            if action.kind is not ActionKind.LOOK:
                (self._awake.add if took_s else self._awake.discard)(action.url)
            found = SleepState.AWAKE if action.url in self._awake else SleepState.ASLEEP
            if self._obstacle and action.url == A:
                found = SleepState.SLEEPLESS
            self.core.acted(action, found, self._obstacle, took_s, self.now)
            self.flush()

    def wants(self, model, name=""):
        return self.ask("", model=model, request_id=name)

    def swap_to(self, model, name=""):
        lease = self.wants(model, name)
        while lease not in self.granted:
            self.wait(0.2)
            self.act()
        self.end(lease)

    def phases(self):
        return [each.turn.phase for each in self.pool().replicas]

    def findings(self):
        return list(self.observer.status().findings)

    async def why(self, name):
        return (await self.call("Explain", request_id=name)).why_waited


def shown(view, width):
    console = Console(file=io.StringIO(), width=width, markup=False)
    console.print(view)
    return [line.split() for line in console.file.getvalue().splitlines()]


async def test_status_and_explain_follow_a_swap():
    fleet = Sharing()
    assert (fleet.phases(), fleet.pool().capacity) == (["awake", "asleep"], 4)

    running, waiter = fleet.wants("a"), fleet.wants("b", "late")
    while fleet.phases()[0] == "awake":
        fleet.wait(0.2)
    (device,) = fleet.observer.status().devices
    assert (fleet.phases(), fleet.pool().awaiting_turn) == (["making way", "asleep"], 1)
    assert (device.name, device.holder, device.next, device.asleep) == ("gpu0", A, B, 1)
    assert device.next_in_s > 0
    words = "it waits for its model's turn on device gpu0, behind model 'a', which is making way; that should"
    assert (await fleet.why("late")).startswith(words)

    fleet.end(running)
    fleet.act(until=ActionKind.WAKE)
    assert fleet.phases() == ["asleep", "waking"]
    assert "on device gpu0, where it is waking now" in await fleet.why("late")

    fleet.act()
    fleet.end(waiter)
    waited_s = (await fleet.call("Explain", request_id="late")).waited_s
    words = f"it waited {waited_s:.1f} s for its model's turn on device gpu0, behind model 'a'"
    assert await fleet.why("late") == words
    fleet.swap_to("a")
    fleet.swap_to("b")
    assert await fleet.why("late") == words, "later turns change nothing"


async def test_a_request_that_only_waited_for_a_slot_is_not_said_to_have_waited_for_a_turn():
    fleet = Sharing()
    fleet.swap_to("b")
    fleet.wait(1)
    first, *_ = [fleet.wants("b", f"r{number}") for number in range(5)]
    fleet.wait(1)
    assert "turn" not in await fleet.why("r4")
    fleet.end(first)

    assert "had a free slot" in await fleet.why("r4")


async def test_a_router_has_turns_too():
    fleet = Observed({A: None})
    rooms = {name: Room(name, 1, 1000) for name in "ab"}
    models = dict.fromkeys(rooms, "{}")
    facts = EngineFacts("llama.cpp", models=models, runs_models_apart=True, rooms=rooms, most_loaded=1)
    fleet.core.described(A, facts, fleet.now)
    fleet.core.load_read(A, EngineLoad("/v1/models", loaded_models=frozenset("a")), fleet.now)
    running, waiter = fleet.ask("", model="a"), fleet.ask("", model="b", request_id="late")
    fleet.wait(1)
    waits = await fleet.call("Explain", request_id="late")
    fleet.end(running)
    while waiter not in fleet.granted:
        fleet.wait(0.2)
    waited = await fleet.call("Explain", request_id="late")

    assert waits.why_waited.startswith(f"it waits for its model's turn on {A}, behind model 'a'; that should")
    assert waited.why_waited == f"it waited for its model's turn on {A}, behind model 'a'"


def test_sleeping_and_a_short_wake_are_no_findings():
    fleet = Sharing(apart=True)
    assert [each.capacity for each in fleet.observer.status().pools] == [4, 0]
    assert fleet.findings() == []

    fleet = Sharing()
    fleet.wants("b")
    fleet.wait(2)
    assert fleet.findings() == []
    fleet.act()
    assert fleet.pool().recent.queue_wait_p95_s > WAKE_S
    assert fleet.findings() == []


def test_long_waits_for_a_turn_call_for_devices_and_not_for_replicas():
    fleet = Sharing()
    fleet.wants("a")
    for _ in range(2):
        fleet.wants("b")
    fleet.wait(12)
    for _ in range(SAMPLES):
        fleet.observer.sample_demand(fleet.observer.fleet())

    (finding,) = (each for each in fleet.findings() if each.subject == POOL)
    assert "its model's turn on device gpu0" in finding.text
    assert "Add a device" in finding.advice
    assert fleet.pool().wanted_replicas == 1


def test_a_replica_that_cannot_sleep_is_named_with_its_flag():
    (finding,) = Sharing(obstacle="start it with --enable-sleep-mode").findings()

    assert finding.subject == A
    assert finding.text.endswith("on device gpu0: start it with --enable-sleep-mode")


def test_the_metrics_count_wakes():
    fleet = Sharing()
    fleet.swap_to("b")

    lines = b"".join(metrics_text(fleet.observer)).decode().splitlines()

    for name, url, value in (("awake", A, 0), ("awake", B, 1), ("wakes_total", B, 1), ("wake_seconds", B, 3)):
        assert f'capq_replica_{name}{{device="gpu0",replica="{url}"}} {value}.0' in lines


@pytest.mark.parametrize("width", [80, 160])
def test_the_terminal_shows_sleepers_and_devices(width):
    status = Sharing().observer.status()

    for view in (status_view.full(status, width), status_view.glance(status, "", width, 24)):
        lines = shown(view, width)
        assert ["gpu0", "a", "-", "-", "1/2", "0"] in lines
        assert ["gpu0", "asleep", "-"] in [line[1:4] for line in lines]


async def test_the_dashboard_shows_who_has_each_device(browser):
    fleet = Sharing(MARKUP)
    async with fleet.admin_port() as url, await browser.new_page() as page:
        await page.goto(url)
        states, cells = page.locator("#replicas .badge"), page.locator("#devices td")

        await expect(states).to_have_text(["up", "asleep"])
        await expect(cells).to_have_text([MARKUP, "a", "–", "–", "1/2", "0"])  # noqa: RUF001
        await expect(page.get_by_label("Replicas", exact=True)).to_contain_text("1 asleep0 of 4 slots")
        fleet.wants("b")
        fleet.wait(2)
        fleet.act(until=ActionKind.WAKE)
        await expect(states).to_have_text(["asleep", "waking"])
        await expect(cells.nth(2)).to_have_text("b")
        await browser.close()
