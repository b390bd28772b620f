"""Runs the hooks that follow an answer that is not streamed: the callback and the log record.

Hooks run in the background and hold no slot. Warnings name the request and the host, never a body or a path.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import anyio

from capq.admission.admission import StartTask
from capq.apis.errors import HttpError
from capq.forwarder.callbacks import AllowList, Destination, basic_auth
from capq.forwarder.envelopes import Envelope, encode
from capq.forwarder.settings import HookSettings
from capq.frontend.telemetry.metrics import WorkerMetrics
from capq.net.lines import write_lines

PAUSES_S = (0, 1, 2)  # before each try
TRY_TIMEOUT_S = 10
# These limits are per hook and worker, so a hung receiver neither fills memory nor stops the other hook.
MAX_PENDING = 1000
MAX_PENDING_BYTES = 256 << 20

log = logging.getLogger(__name__)

Delivery = Callable[[bytes], Awaitable[str | None]]
"""Delivers a body once. Returns the cause of a failure, or None."""


@dataclass(frozen=True)
class Callback:
    destination: Destination
    authorization: str = field(repr=False)


class Hooks:
    def __init__(self, settings: HookSettings, start_task: StartTask, metrics: WorkerMetrics) -> None:
        self._settings = settings
        self._default = Destination.parse(url) if (url := settings.default_callback_url) else None
        hosts = settings.allowed_callback_hosts
        self._allowed = AllowList((*hosts, self._default.address) if self._default else hosts)
        self._sink = _sink(settings.log_sink) if settings.logs and settings.log_sink else None
        self._callbacks = _Backlog("callback", start_task, metrics)
        self._records = _Backlog("logging", start_task, metrics)

    def callback_for(self, envelope: Envelope) -> Callback | None:
        """Finds a request's callback. Raises HttpError for a forbidden one, before any work is done."""
        if not self._settings.calls_back:
            return None
        destination = self._checked(envelope.callback_url) if envelope.callback_url else self._default
        return Callback(destination, self._authorization(envelope, destination)) if destination else None

    def run(self, request_id: bytes, envelope: Envelope, callback: Callback | None, answer: Any) -> None:
        if not callback and not self._sink:
            return
        if isinstance(answer, dict):
            answer = answer | {"task_id": None}  # Receivers expect this key of llm-engine's queue.
        if callback:
            headers = {"authorization": callback.authorization}
            self._callbacks.add(request_id, partial(_post, callback.destination, headers), encode(answer))
        if self._sink:
            self._records.add(request_id, self._sink, self._record(envelope, answer))

    def _checked(self, url: str) -> Destination:
        try:
            destination = Destination.parse(url)
        except ValueError as error:
            raise HttpError(422, "bad_envelope", f"callback_url: {error}") from None
        if destination not in self._allowed:
            cause = f"callback_url: {destination.address} is not in hooks.allowed_callback_hosts"
            raise HttpError(403, "callback_not_allowed", cause)
        return destination

    def _authorization(self, envelope: Envelope, destination: Destination) -> str:
        # The default password belongs to the default receiver, not to whichever one a client picks.
        is_default = self._default is None or destination.origin == self._default.origin
        auth = envelope.callback_auth or (self._settings.default_callback_auth if is_default else None)
        if auth and auth.kind == "basic":
            return basic_auth(auth.username, auth.password)
        return basic_auth(self._settings.user_id, "")

    def _record(self, envelope: Envelope, answer: Any) -> bytes:
        settings = self._settings
        request = {name: value for name, value in envelope.document.items() if name != "callback_auth"}
        record = {
            "REQUEST_BODY": encode(request).decode(),
            "RESPONSE_BODY": answer,
            "ENDPOINT_ID": settings.endpoint_id,
            "ENDPOINT_NAME": settings.endpoint_name,
            "ENDPOINT_TYPE": settings.endpoint_type,
            "BUNDLE_ID": settings.bundle_id,
            "LABELS": settings.labels,
        }
        return encode(record) + b"\n"


class _Backlog:
    """Runs one hook's deliveries with retries, and bounds how many are pending."""

    def __init__(self, hook: str, start_task: StartTask, metrics: WorkerMetrics) -> None:
        self._start_task = start_task
        self._metrics = metrics
        self._hook = hook
        self._count = self._bytes = 0

    def add(self, request_id: bytes, deliver: Delivery, body: bytes) -> None:
        if self._count >= MAX_PENDING or self._bytes >= MAX_PENDING_BYTES:
            self._failed(request_id, f"{self._count} earlier deliveries have not ended")
        else:
            self._count += 1
            self._bytes += len(body)
            self._start_task(self._deliver(request_id, deliver, body))

    async def _deliver(self, request_id: bytes, deliver: Delivery, body: bytes) -> None:
        try:
            for pause_s in PAUSES_S:
                await asyncio.sleep(pause_s)
                if (cause := await deliver(body)) is None:
                    return
            self._failed(request_id, f"{cause}, on the last of {len(PAUSES_S)} tries")
        finally:
            self._count -= 1
            self._bytes -= len(body)

    def _failed(self, request_id: bytes, cause: str) -> None:
        self._metrics.error("", f"{self._hook}_hook")
        log.warning("The %s hook failed for request %s: %s", self._hook, request_id.decode(), cause)


def _sink(text: str) -> Delivery:
    if "://" in text:
        return partial(_post, Destination.parse(text), {})
    return partial(_append, Path(text).expanduser())


async def _post(destination: Destination, headers: dict[str, str], body: bytes) -> str | None:
    headers = headers | {"content-type": "application/json"}
    try:
        # Each post has its own session, so that no cookie or connection passes between clients' callbacks.
        async with (
            asyncio.timeout(TRY_TIMEOUT_S),
            aiohttp.ClientSession() as http,
            http.post(destination.url, data=body, headers=headers, allow_redirects=False) as answer,
        ):
            return None if 200 <= answer.status < 300 else f"{destination.address} answered {answer.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:  # Their messages would reveal the URL.
        return f"{destination.address} gave no answer ({type(error).__name__})"


async def _append(path: Path, record: bytes) -> str | None:
    def write() -> None:
        # One write keeps workers' records from mixing, and reopening lets the file be rotated.
        with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
            write_lines(file.fileno(), record)

    try:
        await anyio.to_thread.run_sync(write, abandon_on_cancel=True)
    except OSError as error:
        return f"cannot write to {path}: {error.strerror}"
    return None
