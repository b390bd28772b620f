"""The dashboard's usage page in a real browser, and the JSON that it reads."""

import asyncio
from time import time

import aiohttp
import anyio
import pytest
from playwright.async_api import expect

from capq.broker.election.state import ElectionState
from capq.broker.observe.dashboard.api import ROWS_AT_ONCE
from capq.limits.periods import DAY_S, start_of
from capq.protocol.messages import UsageTable
from testbed.core.observed import Observed
from testbed.waiting import PATIENCE_S, eventually
from tests.inspection.stores import add_usage, break_store, store_of

pytestmark = pytest.mark.anyio

NOW = time()  # The browser's clock stays here, so that midnight changes nothing.
MARKUP = '"><img src=x onerror=alert(1)><i>&a=b'
expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture
async def page(browser):
    """It keeps the console's errors in `errors`."""
    page = await browser.new_page(timezone_id="Pacific/Kiritimati")
    await page.clock.set_fixed_time(NOW)
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(error.message))
    yield page
    await page.close()


@pytest.fixture
def fleet(tmp_path):
    fleet = Observed()
    with store_of(fleet.observer, tmp_path):
        yield fleet


@pytest.fixture
async def url(fleet):
    async with fleet.admin_port() as url:
        yield url


def add(fleet, *lines):
    add_usage(fleet.observer.keeper, *({"ended_at": NOW} | line for line in lines))


def press(page, name):
    return page.get_by_role("button", name=name, exact=True).click()


def cells(page, section, row):
    return page.locator(f"#{section} tbody tr").nth(row).locator("td")


async def test_it_adds_up_a_span_by_a_grouping_and_names_stay_text(page, fleet, url):
    fleet.set_tenants({"search": {"budget": {"tokens": 1000}}, "batch": {}})
    fleet.end(fleet.ask("search"), prompt_tokens=800, output_tokens=50)
    add(
        fleet,
        {"tenant": "search", "key": "k1", "requests": 3, "prompt_tokens": 1000, "spend": 12.5},
        {"tenant": "batch", "model": MARKUP, "output_tokens": 20, "estimated_requests": 1, "spend": 0.004},
        {"tenant": "gone", "ended_at": start_of("month", NOW) - 1, "prompt_tokens": 7},
    )
    await page.goto(url)
    await expect(page.locator("#tenants")).to_contain_text("85%")
    await expect(page.get_by_label("Tenants", exact=True)).to_contain_text("has spent 85% of its budget")
    await page.get_by_role("link", name="Usage").click()

    total = ["Total", "4", "1", "~1,000", "~0", "~20", "~1,020", "~12.50"]
    await expect(cells(page, "sums", 0)).to_have_text(total)
    await expect(cells(page, "sums", 1).last).to_have_text("12.50")
    await expect(page.locator(".legend > div")).to_have_text(["search12.50", "batch0.004"])
    await expect(page.locator("#plot rect")).to_have_count(2)
    await expect(page.locator("#budgets tbody")).to_contain_text("search85%85001,000tokens a month")

    await press(page, "Model")
    await press(page, "Requests")
    await expect(page.locator(".legend > div")).to_have_text(["smol3", f"{MARKUP}1"])
    await expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    assert await page.locator("i, img[src=x]").count() == 0

    await press(page, "Key")
    await press(page, "Today")
    await expect(page.locator("#plot h2")).to_have_text("Requests by hour")
    await expect(page.locator(".legend > div")).to_have_text(["search: k13", "batch: (no key)1"])

    await press(page, "Last month")
    await press(page, "Dates")
    await page.reload()
    await expect(page.locator(".legend > div")).to_have_text(["gone: (no key)1"])
    await expect(page.locator("#sums")).to_contain_text("None of this usage had a price")
    await page.get_by_label("Usage over time").press("Home")
    await expect(page.locator(".legend b")).to_have_text("0")

    await page.set_viewport_size({"width": 360, "height": 740})
    await eventually(lambda: page.evaluate("document.documentElement.scrollWidth"), equals=360)
    await page.get_by_label("From").fill("2999-01-01")
    await expect(page.locator("#message")).to_contain_text("Choose two dates")
    assert page.errors == []


async def test_of_many_tenants_it_asks_for_only_the_largest_by_day(page, fleet, url):
    days = NOW, NOW - DAY_S
    add(
        fleet,
        *({"tenant": f"t{n}", "prompt_tokens": n, "ended_at": at} for n in range(1, 1001) for at in days),
    )
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    await page.goto(f"{url}/usage.html?span=week&by=tenant")

    largest = [f"t{n}{2 * n:,}" for n in range(1000, 994, -1)]
    await expect(page.locator(".legend > div")).to_have_text([*largest, f"994 others{994 * 995:,}"])
    await expect(cells(page, "sums", 101).first).to_have_text("900 others")
    (detailed,) = (each for each in asked if each.count("group_by") > 1)
    assert detailed.count("query.tenants") == 6
    await page.get_by_label("Filter by name").fill("t999")
    await expect(page.locator("#sums td:first-child")).to_have_text(["Total", "t999"])


async def test_it_says_why_it_has_nothing_to_show(page, fleet, url):
    message, keeper = page.locator("#message"), fleet.observer.keeper

    async def look_again():
        fleet.now += 1  # past the shared answers
        await page.goto(f"{url}/usage.html")

    await look_again()
    await expect(message).to_contain_text("No usage in this span")
    await expect(page.locator("#budgets")).to_contain_text("there are no tenants")

    fleet.observer.keeper = None
    await look_again()
    await expect(message).to_contain_text("This broker has no store")

    fleet.observer.keeper = keeper
    await break_store(keeper)
    await look_again()
    await expect(message).to_contain_text("The store cannot be used: connection refused")
    await expect(page.get_by_role("alert")).to_contain_text("requests are served")
    await page.get_by_role("link", name="Status").click()
    await expect(page.get_by_label("Store", exact=True)).to_contain_text("Trouble")

    fleet.core.stand_by(fleet.now)
    fleet.observer.election = ElectionState(leader="other:7771")
    await look_again()
    await expect(message).to_contain_text("other:7771 leads")


async def get(url):
    async with aiohttp.ClientSession() as http, http.get(url) as answer:
        return await answer.json() if answer.ok else (answer.status, await answer.text())


async def test_a_repeated_key_fills_a_list_and_a_long_answer_is_whole(fleet, url):
    names = sorted(f"t{n}" for n in range(2 * ROWS_AT_ONCE + 1))
    add(fleet, *({"tenant": name} for name in names))
    call = f"{url}/api/GetUsage?query.start={int(NOW)}&query.group_by=tenant"

    assert [row["tenant"] for row in (await get(call))["table"]["rows"]] == names
    some = await get(f"{call}&query.group_by=model&query.tenants=t1&query.tenants=t2")
    assert [(row["tenant"], row["model"]) for row in some["table"]["rows"]] == [
        ("t1", "smol"),
        ("t2", "smol"),
    ]
    assert (await get(f"{call}&query.tenants=none"))["table"]["rows"] == []
    for fault in ("query.group_by=colour", "query.tenants.x=1", "query=1", "query.end=soon"):
        assert (await get(f"{call}&{fault}"))[0] == 400


async def test_a_slow_report_does_not_hold_up_the_status(fleet, url):
    has_begun, may_end = anyio.Event(), anyio.Event()

    async def slow_report(_):
        has_begun.set()
        await may_end.wait()
        return UsageTable()

    fleet.observer.keeper.report = slow_report
    report = asyncio.create_task(get(f"{url}/api/GetUsage"))
    with anyio.fail_after(PATIENCE_S):
        await has_begun.wait()
        assert "pools" in await get(f"{url}/api/GetStatus")
        may_end.set()
        assert await report == {"table": {"start": 0, "end": 0, "rows": []}}
