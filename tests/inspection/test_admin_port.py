"""Who may see the dashboard, and the JSON that it reads."""

from base64 import b64encode

import aiohttp
import pytest

from capq.broker.observe.dashboard.api import SHARED_FOR_S
from testbed.core.observed import Observed
from testbed.core.stage import POOL

pytestmark = pytest.mark.anyio

PATHS = ("/", "/main.js", "/api/GetStatus", "/metrics")
BROWSER = {"accept-language": "en"}


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def statuses(http, url, headers):
    found = []
    for path in PATHS:
        async with http.get(url + path, headers=headers) as answer:
            found.append(answer.status)
    return found


def basic(login):
    return f"Basic {b64encode(login.encode()).decode()}"


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        ("Bearer operator", 200),
        (basic("anyone:read:only"), 200),
        (basic(":operator"), 200),
        (basic("operator:"), 401),
        (basic("anyone:wrong"), 401),
        ("Basic é", 401),
        ("", 401),
    ],
)
async def test_beyond_loopback_everything_needs_a_secret(http, authorization, status):
    settings = {"admin_host": "0.0.0.0", "token": "operator", "read_token": "read:only"}
    async with Observed().admin_port(**settings) as url:
        headers = {"authorization": authorization, "host": "broker.example", **BROWSER}

        assert await statuses(http, url, headers) == [status] * len(PATHS)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("capq.localhost", 200),
        ("127.0.0.1:7772", 200),
        ("[::1]:7772", 200),
        ("site.example:7772", 403),
        ("localhost.site.example", 403),
        ("127.0.0.1.site.example", 403),
        ("[", 403),
    ],
)
async def test_on_loopback_a_browser_must_use_a_local_name_but_a_scraper_need_not(http, host, status):
    async with Observed().admin_port() as url:
        assert await statuses(http, url, {"host": host, **BROWSER}) == [status] * len(PATHS)
        assert await statuses(http, url, {"host": host}) == [status, status, status, 200]


@pytest.mark.parametrize(
    ("path", "status", "text"),
    [
        ("RemovePool?name=main", 404, "the calls are"),
        ("WatchStatus", 404, "the calls are"),
        ("Explain?request_id=missing", 404, "no open request"),
        ("ListWaiters?page_size=-1", 400, "page_size"),
        ("ListWaiters?colour=red", 400, "colour"),
        ("ListWaiters?filter=x", 400, "filter"),
        ("ListWaiters?page_size.x=1", 400, "page_size"),
        ("ListWaiters?page_token=x", 400, "page_token"),
    ],
)
async def test_a_bad_call_names_its_fault(http, path, status, text):
    async with Observed().admin_port() as url, http.get(f"{url}/api/{path}") as answer:
        assert (answer.status, text in await answer.text()) == (status, True)
        assert "default-src 'none'" in answer.headers["content-security-policy"]


async def test_pages_share_an_answer_for_a_moment(http):
    fleet = Observed()
    async with fleet.admin_port() as url:

        async def leases():
            async with http.get(f"{url}/api/ListLeases?filter.pool={POOL}") as answer:
                return (await answer.json())["leases"]

        assert await leases() == []
        fleet.ask("")
        assert await leases() == []
        fleet.now += SHARED_FOR_S
        (lease,) = await leases()

    assert (lease["first_token_s"], lease["tenant"], lease["outcome"]) == (None, "", "OUTCOME_UNSPECIFIED")
