"""The dashboard in a real browser."""

import math
import re
import signal

import pytest
from playwright.async_api import expect

from capq.broker.core import Probe
from capq.broker.election.state import ElectionState
from capq.cli.demo import CAPACITY, PEOPLE, REPLICAS
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.enums import Outcome
from capq.protocol.messages import Acquire, Rejection
from testbed.core.decoding import Decoding
from testbed.core.observed import Observed
from testbed.core.observed_traffic import TENANTS, Traffic, urls_of
from testbed.core.stage import A, B
from testbed.engine_stacks import ask, serve
from testbed.prompts import chat
from testbed.waiting import PATIENCE_S, eventually

pytestmark = pytest.mark.anyio

TOKEN = "the-token"
expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture
async def page(browser):
    """It answers a login prompt, and keeps the console's errors in `errors`."""
    page = await browser.new_page(http_credentials={"username": "me", "password": TOKEN})
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(error.message))
    yield page
    await page.close()


def card(page, name):
    return page.get_by_label(name, exact=True)


def headline(page):
    return page.get_by_label("What to look at first")


def choose_pool(page, name):
    return page.get_by_label("Pool", exact=True).select_option(name)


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
        for election, words in [
            (ElectionState(), "No broker leads yet"),
            (ElectionState(leader="other:7771"), "other:7771 leads"),
            (ElectionState(trouble="etcd is away"), "the election cannot be held: etcd is away"),
        ]:
            fleet.observer.election = election
            fleet.now += 1
            await expect(page.get_by_role("alert")).to_contain_text(words)
        await expect(page.locator("#suspects .badge")).to_have_count(0)
        assert page.errors == []

        stranger = await page.context.browser.new_page(http_credentials={"username": "me", "password": "no"})
        assert (await stranger.goto(url)).status == 401
        await stranger.close()

    await expect(page.get_by_role("alert")).to_contain_text("The broker does not answer")


async def test_it_shows_what_an_engine_tells_and_a_dash_for_the_rest(page):
    fleet = Observed({A: 4})
    fleet.core.described(A, EngineFacts("vllm", context_length=2048), fleet.now)
    fleet.core.load_read(A, EngineLoad("/metrics", (4,), (0,), kv_use=0.5), fleet.now)

    async with fleet.admin_port() as url:
        await page.goto(url)
        dash = "\N{EN DASH}"
        await expect(page.locator("#engines tbody td")).to_have_text(
            ["a", "vllm", "configured", "4", "0", "50%", dash, dash, "2,048", dash, "/metrics, 0 ms ago"]
        )
        assert page.errors == []


@pytest.mark.parametrize(
    ("slowdown", "streaming", "seconds"), [(math.inf, True, 8), (100, True, 14), (40, False, 60)]
)
async def test_a_replica_that_passes_its_probes_but_lags_is_named(page, slowdown, streaming, seconds):
    fleet = Traffic(2, 4)
    fleet.load(0.5, streaming=streaming)
    fleet.run(10)

    async with fleet.admin_port() as url:
        await page.goto(url)
        await expect(headline(page)).to_contain_text("Nothing looks wrong")
        fleet.slowdown["http://code-1"] = slowdown
        fleet.run(seconds)
        await expect(headline(page)).to_contain_text("capq replica drain http://code-1")
        await expect(page.locator("#replicas tbody tr").first).to_contain_text(re.compile("code-1.*slow"))


@pytest.mark.timeout(900)
async def test_a_real_vllm_that_is_stopped_is_named_and_cleared_once_it_goes_on(lab, page, vllm):
    stack = await serve(lab, [vllm])
    await page.goto(await stack.frontend.process.announced("Dashboard"))
    await expect(headline(page)).to_contain_text("Nothing looks wrong")

    vllm.signal_engine_core(signal.SIGSTOP)
    try:
        answer = await stack.client().send(ask(stream=True))
        await expect(card(page, "Replicas")).to_contain_text(
            f"{vllm.url} is down: its engine has requests", timeout=240_000
        )
        await expect(headline(page)).to_contain_text(vllm.url)
    finally:
        vllm.signal_engine_core(signal.SIGCONT)

    await answer.until_over()
    await expect(page.locator("#replicas .badge")).to_have_text("up", timeout=240_000)


async def test_every_verdict_and_figure_follows_the_chosen_pool(page):
    fleet = Traffic(2, 4)
    fleet.load(9, ["batch"], "chat")
    fleet.load(3, ["search"], "code")
    fleet.run(4)

    async with fleet.admin_port() as url:
        await page.goto(url)
        await choose_pool(page, "code")
        await expect(card(page, "Tenants").locator(".finding")).to_have_text(
            [re.compile("Tenant search sent")]
        )
        await expect(page.locator("#tenants tbody td:first-child")).to_have_text(["search"])

        for replica in urls_of("chat", 5) + fleet.urls:
            fleet.probe(replica, Probe.FAILED, times=5)
        fleet.run(1)
        await expect(headline(page)).to_contain_text("Pool code has no replica up: 2 down")
        await expect(card(page, "Replicas")).to_contain_text(re.compile("Trouble0 of 2 up"))
        assert page.errors == []

        await page.goto(f"{url}?pool=nosuch")
        await expect(page.get_by_role("alert")).to_contain_text("There is no pool named nosuch")
        await expect(page.get_by_role("main")).to_be_hidden()
        await choose_pool(page, "chat")
        await expect(card(page, "Replicas")).to_contain_text("1 of 6 up")


async def test_a_full_queue_is_trouble_beside_a_tenant_over_its_rate_and_so_is_a_lost_frontend(page):
    fleet = Traffic(2, 4, max_waiting=0)
    fleet.set_tenants({name: {} for name in TENANTS} | {"ads": {"requests_per_minute": 1}})
    fleet.load(9, ["ads"], "chat")
    fleet.load(2, ["search", "batch"], "code")
    fleet.run(4)

    async with fleet.admin_port() as url:
        await page.goto(url)
        await expect(card(page, "Queue")).to_contain_text(re.compile("Trouble.*Pool code refused"))
        fleet.peer.breaks()
        fleet.now += 1
        await expect(headline(page)).to_contain_text("No frontend is connected")


async def test_the_holder_of_the_slots_is_blamed_and_an_open_explanation_follows_its_request(page):
    fleet = Observed({A: 2}, tenants={"batch": {}, "search": {}}, when_down="wait")
    fleet.ask_many(2, "batch")
    low = fleet.ask("search", "low", request_id="low")
    fleet.pass_time(2)

    async with fleet.admin_port() as url:
        await page.goto(url)
        await expect(headline(page)).to_contain_text("Tenant batch holds 2 of the 2 slots")
        await page.get_by_role("button", name="Waiting").press("Enter")
        await page.get_by_role("button", name="low", exact=True).press("Enter")
        dialog = page.get_by_role("dialog")
        await expect(dialog).to_contain_text("at its capacity")

        fleet.ask("batch")
        fleet.wait(0.5)
        fleet.serve(1)
        fleet.probe(A, Probe.FAILED, times=5)
        fleet.wait(1)
        await expect(dialog).to_contain_text("a higher priority went first; no replica of its pool is up")

        fleet.end(low, Outcome.UNSPECIFIED, status=504, error="deadline_timeout")
        fleet.wait(1)
        await expect(dialog).to_contain_text("timed out: its deadline passed")
        await page.keyboard.press("Escape")
        await expect(page.locator("#requests .note")).to_have_text("None")

        await page.get_by_label("Queue wait over time").press("ArrowLeft")
        await expect(page.get_by_label("Slot use over time")).to_have_attribute(
            "aria-valuetext", re.compile("s ago: 100%")
        )
        assert page.errors == []


async def test_a_request_is_found_by_its_duration_its_filters_or_its_page_and_a_click_opens_that_one(page):
    fleet = Observed({A: 1, B: 1}, tenants={"batch": {}, "search": {}})
    slow = fleet.ask("batch", request_id="same", replica=A)
    fleet.wait(5)
    fleet.end(slow, Outcome.UNSPECIFIED, status=400)
    for request_id in [*map(str, range(20)), "same"]:
        fleet.wait(0.1)
        fleet.end(fleet.ask("search", request_id=request_id, replica=B))
    fleet.peer.says(Rejection("stranger", status=401, error="no_key", ago_s=60))
    rows = page.locator("#requests tbody tr")

    async with fleet.admin_port() as url:
        await page.goto(url)
        await page.get_by_role("button", name="Next").click()
        await expect(page.locator("#requests .note")).to_contain_text("13 to 23 of 23")
        await expect(rows.last).to_contain_text("strangerrefused")
        await page.get_by_role("button", name="same").click()
        await expect(page.get_by_role("dialog")).to_contain_text(re.compile("batch.*bad request.*status 400"))
        await page.get_by_role("button", name="Close").click()

        await page.get_by_role("button", name="Slowest").click()
        await expect(rows.first).to_contain_text("samebad request5 s")
        for name, value in {"Tenant": "batch", "Replica": A, "End": "ENDING_BAD_REQUEST"}.items():
            await page.get_by_label(f"{name} of the requests").select_option(value)
            await expect(rows).to_have_count(1)
            await page.get_by_label(f"{name} of the requests").select_option("")
            await expect(rows).to_have_count(12)
        assert page.errors == []


DIFFERENCES_IN_VIEW = """() => [...document.querySelectorAll("#replicas .long-name > :nth-child(2)")]
  .filter((part) => part.getBoundingClientRect().right <= part.closest("td").getBoundingClientRect().right)
  .map((part) => part.textContent)"""
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const luminance = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const channels = [...canvas.getImageData(0, 0, 1, 1).data];
    const [r, g, b] = channels.map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const badge = document.querySelector("#link");
  return Math.min(...["good", "warning", "severe", "blue", "quiet"].map((tone) => {
    badge.className = `badge ${tone}`;
    const { color, backgroundColor } = getComputedStyle(badge);
    const ratio = luminance(color) / luminance(backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.mark.parametrize(("width", "scheme"), [(360, "light"), (1280, "dark")])
async def test_long_names_keep_what_differs_and_badges_have_contrast(page, width, scheme):
    numbers = [str(number) for number in range(13)]
    fleet = Observed(
        {f"http://vllm-llama-70b-instruct-{n}.inference.svc.cluster.local:8000": 1 for n in numbers}
    )
    await page.set_viewport_size({"width": width, "height": 800})
    await page.emulate_media(color_scheme=scheme)

    async with fleet.admin_port() as url:
        await page.goto(url)
        await eventually(lambda: page.evaluate(DIFFERENCES_IN_VIEW), equals=numbers)
        assert await page.evaluate("document.documentElement.scrollWidth") == width
        assert await page.evaluate(LOWEST_CONTRAST) >= 4.5


async def test_a_slow_decoder_is_named_and_a_card_with_nothing_to_go_by_is_not_ok(page):
    fleet = Decoding()
    fleet.run(10, 8)
    fleet.token_s["http://gpu-1"] = 0.6
    fleet.run(40, 8)

    async with fleet.admin_port() as url:
        await page.goto(url)
        await expect(headline(page)).to_contain_text(re.compile(r"gpu-1 takes \d+ ms or more a token"))
        verdicts = page.locator("#suspects .badge")
        await expect(verdicts).to_have_text(["OK", "Check", "Not checked", "Not checked"])


async def test_no_card_clears_a_flooding_tenant_and_filters_end_with_their_pool(page):
    fleet = Traffic(4, 4)
    fleet.probe(fleet.urls[1], Probe.FAILED, times=5)
    fleet.load(3, ["batch"])
    fleet.run(4)

    async with fleet.admin_port() as url:
        await page.goto(f"{url}?pool=code")
        await expect(card(page, "Tenants")).to_contain_text("Tenant batch sent")
        await page.get_by_label("Replica of the requests").select_option(fleet.urls[0])
        await choose_pool(page, "chat")
        await expect(page.get_by_label("Replica of the requests")).to_have_value("")


# A part of a name is in view unless it is cut or sticks out of its cell.
NAMES_IN_VIEW = """() => [...document.querySelectorAll(":is(#replicas, #tenants) .long-name")].map((name) =>
  [...name.children]
    .filter((part) => part.scrollWidth <= part.clientWidth + 1)
    .filter((part) => part.getBoundingClientRect().right <= name.closest("td").getBoundingClientRect().right)
    .map((part) => part.textContent).join(""))"""


async def test_names_that_differ_late_or_in_two_places_can_be_told_apart(page):
    places = [(number, zone) for number in (0, 1) for zone in "ab"]
    urls = [f"http://vllm-llama-70b-instruct-{n}.inference.us-east-{z}.cluster.local:8000" for n, z in places]
    tenants = [f"customer-support-assistant-{stage}" for stage in ("production", "staging")]
    fleet = Observed(dict.fromkeys(urls, 1), tenants={name: {} for name in tenants})

    async def different_names():
        return len(set(await page.evaluate(NAMES_IN_VIEW)))

    async with fleet.admin_port() as url:
        await page.goto(url)
        for width in (360, 700):
            await page.set_viewport_size({"width": width, "height": 800})
            await eventually(different_names, equals=6)
            await eventually(lambda: page.evaluate("document.documentElement.scrollWidth"), equals=width)


async def test_a_wrong_token_is_told_with_the_one_to_use(browser):
    page = await browser.new_page(http_credentials={"username": "me", "password": "wrong"})

    async with Observed().admin_port(admin_host="0.0.0.0", token=TOKEN) as url:
        assert (await page.goto(url)).status == 401
        await expect(page.locator("body")).to_contain_text(re.compile("token is wrong.*read_token", re.S))
        again = await page.get_by_role("link", name="Try again").get_attribute("href")
        answer = await page.request.get(f"{url}/{again}", headers={"accept": "text/html"})
        assert answer.headers["www-authenticate"].startswith("Basic")
    await page.close()


async def test_a_list_that_shrinks_is_counted_rightly_and_keeps_the_focus(page):
    fleet = Observed({A: 1})
    for number in range(40):
        fleet.ask("", request_id=f"r{number}")
    note = page.locator("#requests .note")

    async with fleet.admin_port() as url:
        await page.goto(url)
        await page.get_by_role("button", name="Waiting").press("Enter")
        for shown in ("1 to 12 of 39", "13 to 24 of 39"):
            await expect(note).to_contain_text(shown)
            await page.get_by_role("button", name="Next").press("Enter")
        await expect(note).to_contain_text("25 to 36 of 39")
        fleet.serve(24)
        fleet.wait(1)
        await expect(note).to_contain_text("1 to 12 of 15")

        await page.get_by_role("button", name="r25", exact=True).press("Enter")
        await expect(page.get_by_role("dialog")).to_be_visible()
        fleet.serve(16)
        fleet.wait(1)
        await expect(note).to_have_text("None")
        await page.keyboard.press("Escape")
        await expect(page.locator("#requests .scroller")).to_be_focused()

        await page.get_by_label("Explain a request id").fill("nosuch")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("dialog")).to_contain_text("it is the x-request-id header")
