"""A redirect keeps its client on capq, where the cap holds."""

import httpx
import pytest

from testbed.prompts import CHAT, chat
from testbed.replica import Call, replying
from testbed.tenants import signed, start, until_usage, with_keys

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {"main": {"replicas": [await shared_lab.replica()], "capacity": 1}}
    return await start(shared_lab, pools=pools, tenants=with_keys(team={}, follower={}))


@pytest.mark.parametrize("header", ["location", "content-location"])
@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("http://HOST/v1/x?a=1#b", "/v1/x?a=1#b"),
        ("HTTPS://HOST/v1/x", "/v1/x"),
        ("//HOST/v1/x", "/v1/x"),
        ("http://HOST", "/"),
        ("http://HOST?a=1", "/?a=1"),
        ("http://HOST//example.com/x", "/example.com/x"),
        ("/v1/x", "/v1/x"),
        ("../x", "../x"),
        ("https://example.com/file", "https://example.com/file"),
    ],
)
async def test_a_replicas_own_address_is_taken_out(stack, client, header, given, seen):
    host = stack.replica.url.removeprefix("http://")
    stack.replica.script = replying(307, headers={header: given.replace("HOST", host)})

    assert (await client.post(headers=signed("team"))).headers[header] == seen


async def test_a_client_that_follows_it_comes_back_and_pays_once(stack):
    def redirect_slashes(call):
        if call.path.endswith("/"):
            return call.reply(307, headers={"location": f"http://{call.headers['host']}{CHAT}"})
        return Call.answer(call)

    stack.replica.script = redirect_slashes
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False, timeout=None) as http:
        answer = await http.post(f"{stack.frontend.url}{CHAT}/", json=chat(), headers=signed("follower"))

    assert (answer.status_code, str(answer.url)) == (200, stack.frontend.url + CHAT)
    usage = answer.json()["usage"]
    await until_usage(stack, "follower", 1, usage["prompt_tokens"], usage["completion_tokens"])


async def test_a_replicas_base_path_is_taken_out_too(lab):
    replica = await lab.replica()
    _, frontend = await lab.serve(f"{replica.url}/base")
    replica.script = replying(200, headers={"location": f"{replica.url}/base{CHAT}"})

    assert (await lab.client(frontend.url).post()).headers["location"] == CHAT
