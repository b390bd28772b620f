"""Every answer has one `Date`, and the request's id where Anthropic's SDK looks for it."""

from email.utils import parsedate_to_datetime

import pytest

from testbed.replica import replying

pytestmark = pytest.mark.anyio

DATE = "Sun, 06 Nov 1994 08:49:37 GMT"


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack()


def values(answer, wanted):
    return [value for name, value in answer.header_list if name == wanted]


async def test_own_and_relayed_answers_get_them(client):
    relayed, refusal = await client.post(), await client.post(headers={"x-capq-deadline-ms": "soon"})

    for answer in (relayed, refusal, await client.get("/health"), await client.get("/metrics")):
        (date,) = values(answer, "date")
        assert parsedate_to_datetime(date).tzname() == "UTC"
    for answer in (relayed, refusal):
        assert values(answer, "request-id") == [answer.headers["x-request-id"]]


async def test_a_replicas_own_are_kept(stack, client):
    stack.replica.script = replying(200, b"", {"date": DATE, "request-id": "its-own"})

    answer = await client.post(path="/work")

    assert (values(answer, "date"), values(answer, "request-id")) == ([DATE], ["its-own"])
