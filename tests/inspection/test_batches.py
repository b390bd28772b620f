"""What operators see of batch work: it is shown apart, and is neither trouble nor demand."""

import io
import re

import pytest
from playwright.async_api import expect
from rich.console import Console

from capq.broker.core.views.batches import KEPT_S, MAX_BATCHES, MAX_TEXT_LENGTH
from capq.broker.observe.autoscaling import SAMPLES
from capq.broker.observe.metrics import metrics_text
from capq.cli import explain_view, status_view
from capq.protocol.enums import Outcome
from capq.protocol.messages import BatchProgress
from testbed.core.observed import Observed
from testbed.core.stage import POOL, A
from testbed.waiting import PATIENCE_S

pytestmark = pytest.mark.anyio

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=PATIENCE_S * 1000)


def full_of_batch_work():
    fleet = Observed({A: 4}, {"lab": {}, "chat": {}})
    for number in range(40):
        fleet.ask("lab", "batch", is_preemptible=True, request_id=f"line{number}")
        fleet.wait(0.1 * (number < 4))  # One of those that run is the youngest.
    fleet.pass_time(4)
    return fleet


def report(fleet, completed, name="batch_1", tenant="lab", status="in_progress"):
    fleet.peer.says(BatchProgress(name, tenant, status, 1000, completed, 5))


def half_done(fleet, **names):
    report(fleet, 395, **names)
    fleet.wait(10)
    report(fleet, 495, **names)


def wanted_replicas(fleet):
    for _ in range(SAMPLES + 1):
        fleet.observer.sample_demand(fleet.observer.fleet())
    return fleet.pool().wanted_replicas


def shown(view, width):
    console = Console(file=io.StringIO(), width=width, markup=False)
    console.print(view)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_a_fleet_that_is_full_of_batch_work_looks_idle_and_well():
    fleet = full_of_batch_work()
    fleet.pass_time(70)
    status = fleet.observer.status()

    for each in (status.pools[0], status.pools[0].tenants[0], fleet.status("lab")):
        assert (each.in_flight, each.waiting, each.batch_in_flight) == (0, 0, 4)
        assert each.batch_waiting == 36 - len(fleet.refused)
    (replica,) = status.pools[0].replicas
    assert (replica.in_flight, replica.batch_in_flight, status.pools[0].longest_wait_s) == (0, 4, 0)
    assert list(status.findings) == []


def test_batch_work_asks_for_one_replica_and_no_more():
    assert wanted_replicas(full_of_batch_work()) == 1

    empty = Observed(when_down="wait")
    empty.core.configure(
        {POOL: empty.observer.fleet().pools[0].settings.model_copy(update={"replicas": ()})}, 0
    )
    assert wanted_replicas(empty) == 0
    empty.ask_many(500, "", "batch")
    empty.wait(5)
    assert wanted_replicas(empty) == 1
    assert list(empty.observer.status().findings) == []


async def test_a_preemption_is_counted_and_explained():
    fleet = full_of_batch_work()
    waiter = await fleet.call("Explain", request_id="line9")
    fleet.ask("chat")
    pool = fleet.pool()
    fleet.end(fleet.running[3], Outcome.UNSPECIFIED, continues=True)
    stopped = await fleet.call("Explain", request_id="line3")

    assert (waiter.state, waiter.place_in_queue) == ("waiting", 6)
    assert (pool.waiting, pool.batch_waiting, pool.batch_preemptions) == (1, 36, 1)
    assert "gave its slot to a request of a higher class" in stopped.summary.why_ended
    assert any(line.startswith("Class batch") for line in shown(explain_view.explanation(stopped), 120))
    lines = b"".join(metrics_text(fleet.observer)).decode().splitlines()
    for name, value in (("in_flight", 1), ("batch_in_flight", 3), ("batch_preemptions_total", 1)):
        assert f'capq_pool_{name}{{pool="{POOL}"}} {value}.0' in lines


def test_a_batch_has_an_estimate_while_it_moves_and_goes_when_it_falls_silent():
    fleet = Observed()
    half_done(fleet)
    assert fleet.observer.status().batches[0].ends_in_s == pytest.approx(50, rel=0.05)
    assert b"capq_batches_lines_left 500.0" in b"".join(metrics_text(fleet.observer))

    report(fleet, 450)  # Another worker has taken it over.
    assert not fleet.observer.status().batches[0].HasField("ends_in_s")
    fleet.wait(KEPT_S + 1)
    assert list(fleet.observer.status().batches) == []


def test_batches_take_bounded_memory():
    fleet = Observed()
    for number in range(MAX_BATCHES + 5):
        report(fleet, 0, name=f"{number} " * 500)
    batches = fleet.observer.status().batches
    assert (len(batches), len(batches[0].id)) == (MAX_BATCHES, MAX_TEXT_LENGTH)

    fleet.wait(KEPT_S + 1)
    report(fleet, 0)
    assert [each.id for each in fleet.observer.status().batches] == ["batch_1"]


@pytest.mark.parametrize("width", [80, 160])
def test_the_terminal_shows_batches_only_where_there_are_some(width):
    fleet = full_of_batch_work()
    half_done(fleet, tenant="[b]\x1b\n")
    status = fleet.observer.status()

    for view in (status_view.full(status, width), status_view.glance(status, "", width, 24)):
        lines = shown(view, width)
        assert "Batch requests: 4 running, 36 waiting, 0 preempted so far" in lines
        assert any(line.startswith(r"batch_1 [b]\x1b\n in progress 500/1,000 5 5") for line in lines)
        assert any("0/4 +4" in line for line in lines)
    assert "batch" not in "".join(shown(status_view.full(Observed().observer.status(), width), width)).lower()


async def test_the_dashboard_shows_batches_apart_from_the_queue(browser):
    fleet = Observed({A: 4})
    async with fleet.admin_port() as url, await browser.new_page() as page:
        await page.goto(url)
        await expect(page.locator("#link")).to_have_text("Live")
        assert "batch" not in (await page.locator("main").inner_text()).lower()

        fleet.ask_many(10, "", "batch")
        fleet.pass_time(4)
        half_done(fleet, name=MARKUP, tenant=MARKUP)
        cells = [MARKUP, MARKUP, "in progress", "500/1,000", "5", re.compile(r"5\d s")]
        await expect(page.locator("#batches td")).to_have_text(cells)
        await expect(page.locator("#batches .note")).to_contain_text("3 requests running, 7 waiting")
        await expect(page.get_by_label("Queue", exact=True)).to_contain_text("OK0 waiting")
        await expect(page.locator("#charts")).to_contain_text("75% batch")
        await browser.close()
