"""The dashboard: the files of static/, and the inspection calls as JSON for them to read."""

from __future__ import annotations

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from capq.broker.observe.dashboard.api import JsonCalls
from capq.broker.observe.observer import Observer

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def routes(observer: Observer) -> list[web.RouteDef]:
    """Makes the routes. It reads the files now, so that an upgrade on disk cannot change the page."""
    found = [web.get("/api/{method}", JsonCalls(observer).answer)]
    for file in (files(__name__) / "static").iterdir():
        if content_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            found.append(web.get(path, partial(_serve, file.read_bytes(), content_type)))
    return found


async def _serve(body: bytes, content_type: str, _: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8")
