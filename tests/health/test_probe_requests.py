"""A probe reads every way in which a server may frame its answer."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from capq.broker.probes import requests
from capq.broker.probes.requests import NoAnswer, new_http_session, request
from capq.protocol.messages import ReplicaInfo

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
async def http():
    async with new_http_session() as session:
        yield session


@asynccontextmanager
async def answering(answer, *, closes):
    """Yields the server's URL, and the heads that it has got."""
    heads = []

    async def serve(reader, writer):
        try:
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer)
            if not closes:
                await reader.read()
        except ConnectionError:
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


@pytest.mark.parametrize(
    ("answer", "closes", "expected"),
    [
        (OK + b"Content-Length: 2\r\n\r\nok", False, (200, b"ok")),
        (OK + b"transfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", False, (200, b"ok")),
        (b"HTTP/1.0 503 Loading\r\n\r\nwait", True, (503, b"wait")),
        (b"HTTP/1.1 204 No Content\r\n\r\n", False, (204, b"")),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"content-length: 2\r\n\r\nok", False, (200, b"ok")),
        (b"HTTP/1.1 200 OK\ncontent-length: 2\n\nok", False, (200, b"ok")),
    ],
)
async def test_a_whole_answer_gives_its_status_and_body(http, answer, closes, expected):
    async with answering(answer, closes=closes) as (url, _):
        assert await request(http, ReplicaInfo(url), "/health") == expected


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0\r\n", OK, OK + b"content-length: 3\r\n\r\nok", b"HTTP/1.1 100 Continue\r\n\r\n"]
)
async def test_anything_less_is_no_answer(http, answer):
    async with answering(answer, closes=True) as (url, _):
        with pytest.raises(NoAnswer, match="did not answer in HTTP"):
            await request(http, ReplicaInfo(url), "/health")


async def test_an_endless_body_is_cut(http, monkeypatch):
    monkeypatch.setattr(requests, "MAX_ANSWER_BYTES", 1000)
    async with answering(OK + b"\r\n" + bytes(2000), closes=False) as (url, _):
        assert (await request(http, ReplicaInfo(url), "/metrics"))[0] == 200


async def test_the_request_has_the_path_and_the_headers_of_its_replica(http):
    async with answering(OK + b"\r\n", closes=True) as (url, heads):
        await request(
            http, ReplicaInfo(f"{url}/base", headers={"Host": "gpu", "x-key": "k"}), "/up now?deep=1"
        )

    first, *fields = heads[0].decode().splitlines()
    assert first == "GET /base/up%20now?deep=1 HTTP/1.1"
    assert [field for field in map(str.lower, fields) if field.startswith(("host", "x-"))] == [
        "host: gpu",
        "x-key: k",
    ]
