"""The official SDKs raise their own errors, and retry when told. They take seconds to import."""

import importlib

import httpx2
import pytest

from testbed.canned import TEXT
from testbed.replica import MODEL
from testbed.tenants import key, start, status_of, with_keys

pytestmark = pytest.mark.anyio

NAMES = ("openai", "anthropic")
QUESTION = [{"role": "user", "content": "Count to five."}]


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    tenants = with_keys(
        narrow={"pools": ["elsewhere"]},
        **{f"spent_{name}": {"requests_per_minute": 1} for name in NAMES},
        **{f"paced_{name}": {"requests_per_minute": 240, "request_burst": 1} for name in NAMES},
    )
    pools = {"main": {"replicas": [await shared_lab.replica()]}, "elsewhere": {"route_prefix": "/elsewhere"}}
    return await start(shared_lab, pools=pools, tenants=tenants)


@pytest.fixture(params=NAMES)
def sdk(request):
    return importlib.import_module(request.param)


@pytest.fixture
async def ask(stack, sdk):
    async def ask(api_key, max_retries=0):
        options = {"api_key": api_key, "max_retries": max_retries, "http_client": http}
        if sdk.__name__ == "openai":
            client = sdk.AsyncOpenAI(base_url=f"{stack.frontend.url}/v1", **options)
            return (
                (await client.chat.completions.create(model=MODEL, messages=QUESTION))
                .choices[0]
                .message.content
            )
        client = sdk.AsyncAnthropic(base_url=stack.frontend.url, **options)
        return (await client.messages.create(model=MODEL, messages=QUESTION, max_tokens=9)).content[0].text

    async with httpx2.AsyncClient(trust_env=False) as http:
        yield ask


async def test_a_wrong_key_is_an_authentication_error(sdk, ask):
    with pytest.raises(sdk.AuthenticationError, match="the API key is not known"):
        await ask("wrong")


async def test_another_tenants_pool_is_a_permission_error(sdk, ask):
    with pytest.raises(sdk.PermissionDeniedError):
        await ask(key("narrow"))


async def test_a_spent_bucket_is_a_rate_limit_error(sdk, ask):
    assert await ask(key(f"spent_{sdk.__name__}")) == TEXT

    with pytest.raises(sdk.RateLimitError, match="over its rate of 1 requests a minute"):
        await ask(key(f"spent_{sdk.__name__}"))


async def test_one_retry_at_the_time_told_is_enough(stack, sdk, ask):
    tenant = f"paced_{sdk.__name__}"

    while (await status_of(stack, tenant)).rate_limited == 0:
        assert [await ask(key(tenant), max_retries=1) for _ in range(2)] == [TEXT] * 2
