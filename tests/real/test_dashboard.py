"""The dashboard in a real browser."""

import re
import signal

import pytest
from playwright.async_api import async_playwright, expect

from capq.cli.demo import CAPACITY, PEOPLE, REPLICAS
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.messages import Acquire
from testbed.outside.programs import require
from testbed.prompts import chat
from testbed.waiting import PATIENCE_S, eventually
from tests.core.stage import A
from tests.inspection.support import Observed

pytestmark = pytest.mark.anyio

TOKEN = "the-token"
expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=require("chromium"))


@pytest.fixture
async def page(browser):
    """It answers a login prompt, and keeps the console's errors in `errors`."""
    page = await browser.new_page(http_credentials={"username": "me", "password": TOKEN})
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(error.message))
    yield page
    await page.close()


async def test_it_shows_the_demo_lose_a_replica_and_its_queue_grow(lab, page):
    demo = lab.spawn("demo", "--port", 0, "--broker-port", 0, "--admin-port", 0)
    url, asked = await demo.announced("Dashboard"), []
    page.on("request", lambda request: asked.append(request.url))
    await page.goto(url)
    rows, queue = page.locator("#replicas tbody tr"), page.get_by_label("Queue", exact=True)

    async def waiting():
        return int((await queue.locator(".figure").inner_text()).split()[0])

    await expect(rows.locator(".badge")).to_have_text(["up"] * REPLICAS)
    for chart in ("Queue wait", "Time to first token", "Slot use", "Cache hits"):
        await expect(page.get_by_label(f"{chart} over time").locator("path.line").first).to_be_attached()
    await page.locator("#requests tbody").hover()  # which holds its rows still
    await page.locator("#requests tbody button").first.click()
    await expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Replicahttp://127.0.0.1:\d+: it"))
    await page.get_by_role("button", name="Close").click()
    assert await waiting() <= PEOPLE

    demo.signal(signal.SIGUSR1)
    await expect(rows.locator(".badge")).to_have_text(["down"] + ["up"] * (REPLICAS - 1))
    await expect(rows.first).not_to_contain_text("%")
    await expect(page.get_by_label("Replicas", exact=True)).to_contain_text("is down")

    long_answer = chat(model="demo", max_tokens=2000)
    await lab.client(await demo.announced("Frontend")).send_many(REPLICAS * CAPACITY + PEOPLE, long_answer)

    async def has_grown():
        return await waiting() > PEOPLE

    await eventually(has_grown)
    await expect(queue).to_contain_text(re.compile(r"Pool demo has \d+ waiting"))

    await page.set_viewport_size({"width": 360, "height": 740})
    await eventually(lambda: page.evaluate("document.documentElement.scrollWidth"), equals=360)
    assert page.errors == []
    assert [each for each in asked if not each.startswith(url)] == []


async def test_after_a_login_names_stay_text_and_it_tells_of_a_standby_and_of_no_broker(page):
    kinds = ("pool", "model", "zone", "tenant", "request", "frontend")
    names = {kind: f'"><img src=x onerror=alert(1)><i>{kind}' for kind in kinds}
    fleet = Observed(tenants={names["tenant"]: {}})
    pool = PoolConfig(replicas=[{"url": A, "zone": names["zone"]}])
    fleet.core.configure({names["pool"]: pool, "other": PoolConfig()}, fleet.now)
    fleet.core.described(A, EngineFacts(models={names["model"]: "{}"}), fleet.now)
    acquire = Acquire(1, names["pool"], names["model"], names["request"], tenant=names["tenant"])
    fleet.hello("session", name=names["frontend"]).says(acquire)

    async with fleet.admin_port(admin_host="0.0.0.0", token=TOKEN) as url:
        await page.goto(url)
        await page.get_by_role("button", name="Running").click()
        for name in names.values():
            await expect(page.get_by_role("cell", name=name).first).to_be_visible()
        await page.get_by_label("Pool", exact=True).select_option(names["pool"])
        await expect(page.locator("#pools")).to_be_hidden()
        await page.get_by_role("button", name=names["request"]).click()
        await expect(page.get_by_role("dialog")).to_contain_text(names["request"])
        await expect(page.get_by_role("dialog")).to_contain_text(names["pool"])
        assert await page.locator("i, img[src=x]").count() == 0

        fleet.core.stand_by(fleet.now)
        fleet.now += 1  # past the shared answers
        await expect(page.get_by_role("alert")).to_contain_text("This broker is a standby")
        assert page.errors == []

    await expect(page.get_by_role("alert")).to_contain_text("The broker does not answer")


async def test_it_shows_what_an_engine_tells_and_a_dash_for_the_rest(page):
    fleet = Observed({A: 4})
    fleet.core.described(A, EngineFacts("vllm", context_length=2048), fleet.now)
    fleet.core.load_read(A, EngineLoad("/metrics", (4,), (0,), kv_use=0.5), fleet.now)

    async with fleet.admin_port() as url:
        await page.goto(url)
        dash = "\N{EN DASH}"
        await expect(page.locator("#engines tbody td")).to_have_text(
            ["a", "vllm", "configured", "4", "0", "50%", dash, "2,048", dash, "/metrics, 0 ms ago"]
        )
        assert page.errors == []
