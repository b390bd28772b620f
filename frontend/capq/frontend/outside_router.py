"""Asks an outside service which replica should take a request, as Ray Serve's HAProxy does."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import msgspec

from capq.admission import edits
from capq.admission.request import ClientRequest
from capq.apis.errors import HttpError
from capq.apis.http import NOT_FORWARDED, Headers, is_valid_header
from capq.net.addresses import join
from capq.protocol.messages import PoolRoute
from capq.session.routes import RouteTable

if TYPE_CHECKING:
    import aiohttp

MAX_ANSWER_BYTES = 1 << 20


class _RouterChoice(msgspec.Struct):
    host: str = ""
    port: int = 0
    replica_id: str = ""
    request_headers: dict[str, str] | None = None


class OutsideRouter:
    def __init__(self, routes: RouteTable) -> None:
        self._routes = routes
        self._http: aiohttp.ClientSession | None = None

    async def choose(self, pool: PoolRoute, request: ClientRequest) -> tuple[str, Headers]:
        """Returns the chosen replica's URL, and the router's headers for it. Raises HttpError."""
        body = request.body.peek() if request.body.is_complete and pool.outside_router_gets_body else b""
        choice = await self._ask(pool, _question(pool, request, has_body=bool(body)), body)
        added = {
            name.lower().encode(): value.encode() for name, value in (choice.request_headers or {}).items()
        }
        added.pop(b"x-request-id", None)  # A replica gets the id that capq's records have.
        if not all(is_valid_header(*header) and header[0] not in NOT_FORWARDED for header in added.items()):
            raise _failed("asked for a header that is not valid")
        pool = self._routes.pools.get(pool.name, PoolRoute())
        for name in filter(None, (choice.replica_id, join(choice.host, choice.port))):
            if url := self._routes.named(pool, name):
                return url, list(added.items())
        raise _failed("chose a replica that is not in the pool")

    async def close(self) -> None:
        if self._http:
            await self._http.close()

    async def _ask(self, pool: PoolRoute, headers: list[tuple[str, str]], body: bytes) -> _RouterChoice:
        import aiohttp  # only a frontend that has such a pool pays for it

        if self._http is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
            self._http = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        url = f"{pool.outside_router}/internal/route"
        try:
            async with asyncio.timeout(pool.outside_router_timeout_s):
                async with self._http.post(url, headers=headers, data=body, allow_redirects=False) as answer:
                    if answer.status != 200:
                        raise _failed(f"answered {answer.status}")
                    return msgspec.json.decode(await _read(answer), type=_RouterChoice)
        except TimeoutError:
            raise _failed(f"did not answer in {pool.outside_router_timeout_s:g} s") from None
        except aiohttp.ClientError:
            raise _failed("cannot be reached") from None
        except (msgspec.MsgspecError, ValueError):
            raise _failed("gave an answer without a valid host, port and replica_id") from None


def _question(pool: PoolRoute, request: ClientRequest, *, has_body: bool) -> list[tuple[str, str]]:
    dropped = {b"accept-encoding"} if has_body else {b"accept-encoding", b"content-encoding"}
    headers = [
        *edits.headers_for(pool, request),
        (edits.OUTSIDE_ROUTER_PREFIX + b"request-path", request.head.path),
    ]
    if request_id := request.head.fields.get(b"x-request-id"):
        headers.append((b"x-request-id", request_id))
    return [(name.decode(), value.decode(errors="replace")) for name, value in headers if name not in dropped]


async def _read(answer: aiohttp.ClientResponse) -> bytearray:
    body = bytearray()
    async for data in answer.content.iter_any():
        body += data
        if len(body) > MAX_ANSWER_BYTES:
            raise _failed("gave an answer that is too large")
    return body


def _failed(cause: str) -> HttpError:
    return HttpError(503, "outside_router", f"the pool's outside router {cause}")
