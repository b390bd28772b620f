"""The broker's own HTTP port, which serves its dashboard and its Prometheus metrics."""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

import anyio
from aiohttp import web
from aiohttp.typedefs import Handler

from capq.broker.access import may_be_rebound, may_scrape
from capq.broker.observe import dashboard
from capq.broker.observe.exposition import CONTENT_TYPE
from capq.broker.observe.metrics import metrics_text
from capq.broker.observe.observer import Observer
from capq.broker.pacer import give_way
from capq.config.broker import BrokerConfig

# A scrape lets others work this often. With a turn for each piece, it would take minutes on a busy loop.
SCRAPE_TURN_S = 0.05

_HEADERS = {
    # Trusted types make the browser refuse `innerHTML`, so no name can ever become markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}

_WHICH_TOKEN = "broker.read_token or broker.token"
_WRONG_TOKEN_PAGE = f"""<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width">
<title>capq: wrong token</title>
<h1>That token is wrong</h1>
<p>Give any user name, and this broker's {_WHICH_TOKEN} as the password.
A tenant's API key does not work here.
<p><a href="?login">Try again</a>
"""


@asynccontextmanager
async def admin_server(
    observer: Observer, settings: BrokerConfig, listener: socket.socket
) -> AsyncIterator[None]:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        _check_caller(request, settings)
        return await handler(request)

    async def metrics(request: web.Request) -> web.StreamResponse:
        """Streams the page, which has tens of megabytes for the largest fleets."""
        response = web.StreamResponse(headers={"content-type": CONTENT_TYPE})
        with suppress(ConnectionError):
            await response.prepare(request)
            await give_way()
            turn_ends_at = 0.0
            for piece in metrics_text(observer) if request.method == "GET" else ():
                await response.write(piece)
                if monotonic() > turn_ends_at:
                    await give_way()
                    turn_ends_at = monotonic() + SCRAPE_TURN_S
        return response

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/metrics", metrics), *dashboard.routes(observer)])
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


def _check_caller(request: web.Request, settings: BrokerConfig) -> None:
    headers = request.headers
    if not may_scrape(settings, headers.get("authorization", "")):
        raise _login_refusal(request)
    # A scraper may know this host by any name. Browsers tell their language, and no page can stop them.
    is_scraper = request.path == "/metrics" and "accept-language" not in headers
    if not is_scraper and may_be_rebound(settings, headers.get("host", "localhost")):
        raise web.HTTPForbidden(text="on loopback, call this port as localhost or by its IP address")


def _login_refusal(request: web.Request) -> web.HTTPUnauthorized:
    has_tried = "authorization" in request.headers
    if has_tried and "text/html" in request.headers.get("accept", "") and "login" not in request.query:
        # With a Basic challenge, a browser would ask again and show nothing of this.
        challenge = {"www-authenticate": 'Bearer error="invalid_token"'}
        return web.HTTPUnauthorized(text=_WRONG_TOKEN_PAGE, content_type="text/html", headers=challenge)
    how = f"send {_WHICH_TOKEN} as `authorization: Bearer`, or as any user's password"
    return web.HTTPUnauthorized(
        text="the token is wrong; " * has_tried + how,
        headers={"www-authenticate": f'Basic realm="capq: the password is {_WHICH_TOKEN}", charset="UTF-8"'},
    )


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
