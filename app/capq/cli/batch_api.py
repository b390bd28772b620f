"""A client of OpenAI's files and batches, which waits for a frontend that has answered before."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, urlsplit

import aiohttp
import click
import msgspec
from msgspec import Struct, field

from capq.cli.plain_text import printable

PATIENCE_S = 600.0
RETRY_S = 0.5
TRIES = 4  # Of a call that leaves something behind, or that may itself be what breaks the connection.
CHUNK_BYTES = 1 << 20
ENDED = ("completed", "failed", "expired", "cancelled")

_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=60)
_AWAY_STATUSES = (502, 503, 504)

_Result = TypeVar("_Result")


class LineCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0

    @property
    def done(self) -> int:
        return self.completed + self.failed


class LineFault(Struct):
    message: str | None = None
    line: int | None = None


class LineFaults(Struct):
    data: list[LineFault] = []


class RemoteBatch(Struct):
    """The fields of a batch that the commands read. `whole` has all that the frontend sent."""

    id: str
    status: str
    input_file_id: str = ""
    created_at: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: LineCounts | None = None
    errors: LineFaults | None = None
    whole: dict[str, Any] = field(default_factory=dict)

    @property
    def counts(self) -> LineCounts:
        return self.request_counts or LineCounts()

    @property
    def state(self) -> str:
        return self.status.replace("_", " ")

    def as_json(self, **more: object) -> str:
        return msgspec.json.encode(self.whole | more).decode()


class _Named(Struct):
    id: str


class _Page(Struct):
    data: list[dict[str, Any]]


class _Cause(Struct):
    message: str


class _Refusal(Struct):
    error: _Cause


class FrontendAway(click.ClickException):
    """A call failed in a way that may pass."""


@asynccontextmanager
async def connected(url: str, key: str | None) -> AsyncIterator[BatchApi]:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise click.BadParameter("it has a character that no key has", param_hint="--api-key")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT) as session:
        yield BatchApi(session, _base_url(url), key)


class BatchApi:
    """The calls that `capq batch` makes. Each raises ClickException with a message for the user."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str) -> None:
        self.url = url
        self.tell: Callable[[str], None] = lambda text: click.echo(text, err=True)
        self._session = session
        self._key = key
        self._has_answered = False

    async def latest(self, limit: int) -> list[RemoteBatch]:
        page = await self._patiently(lambda: self._json("GET", f"batches?limit={limit}"))
        return [self._batch(each) for each in self._shaped(page, _Page).data]

    async def get(self, batch_id: str) -> RemoteBatch:
        return self._batch(await self._patiently(lambda: self._json("GET", f"batches/{_part(batch_id)}")))

    async def cancel(self, batch_id: str) -> RemoteBatch:
        return self._batch(await self._json("POST", f"batches/{_part(batch_id)}/cancel"))

    async def upload(self, path: Path) -> str:
        """Streams a file from the disk, and returns its id."""

        async def send() -> str:
            with _opened(path) as file:
                form = aiohttp.FormData({"purpose": "batch"})
                form.add_field("file", file, filename=printable(path.name), content_type="application/jsonl")
                return self._shaped(await self._json("POST", "files", data=form), _Named).id

        return await self._a_few_times(send)

    async def create(self, file_id: str, endpoint: str) -> RemoteBatch:
        async def send() -> RemoteBatch:
            # An earlier try may have made the batch and lost its answer.
            if made := [each for each in await self.latest(100) if each.input_file_id == file_id]:
                return made[0]
            body = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": "24h"}
            return self._batch(await self._json("POST", "batches", json=body))

        return await self._a_few_times(send)

    async def download(self, file_id: str, into: BinaryIO) -> None:
        async def fetch() -> None:
            into.seek(0)
            into.truncate()
            async with self._request("GET", f"files/{_part(file_id)}/content") as answer:
                async for chunk in answer.content.iter_chunked(CHUNK_BYTES):
                    into.write(chunk)

        await self._a_few_times(fetch)

    async def _a_few_times(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Repeats a call once the frontend answers again."""
        for _ in range(TRIES - 1):
            try:
                return await call()
            except FrontendAway:
                await asyncio.sleep(RETRY_S)
                await self.latest(1)
        return await call()

    async def _patiently(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Repeats a call that changes nothing. If nothing has ever answered, the URL is more likely wrong."""
        gives_up_at = None
        while True:
            try:
                return await call()
            except FrontendAway as away:
                if not self._has_answered or (gives_up_at and monotonic() > gives_up_at):
                    raise
                if not gives_up_at:
                    gives_up_at = monotonic() + PATIENCE_S
                    self.tell(f"Trying again for up to {PATIENCE_S / 60:.0f} min: {away.message}")
                await asyncio.sleep(RETRY_S)

    async def _json(self, method: str, path: str, **body: Any) -> Any:
        async with self._request(method, path, **body) as answer:
            text = await answer.read()
        try:
            return msgspec.json.decode(text)
        except ValueError:
            raise self._not_the_api() from None

    @asynccontextmanager
    async def _request(self, method: str, path: str, **body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method, f"{self.url}/{path}", allow_redirects=False, **body
            ) as answer:
                if answer.status != 200:
                    raise self._refusal(method, path, answer.status, await answer.read())
                self._has_answered = True
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = self._safe(str(error) or "it timed out")
            hint = "" if self._has_answered else ". Name the frontend with --url or OPENAI_BASE_URL."
            raise FrontendAway(f"no answer from {self.url} ({cause}){hint}") from None

    def _refusal(self, method: str, path: str, status: int, body: bytes) -> click.ClickException:
        try:
            cause = self._safe(msgspec.json.decode(body, type=_Refusal).error.message)
        except ValueError:
            cause = "it gave no reason"
        hint = "\nGive your key in OPENAI_API_KEY, or with --api-key." * (status == 401)
        if status in (403, 404, 405) and path.startswith("batches?"):
            hint = "\nIt serves no batches. In capq, `frontend.batches.serve: always` turns them on."
            hint += " Several frontends need a `frontend.batches.store` too."
        may_pass = status in _AWAY_STATUSES or (method == "GET" and status in (429, 500))
        return (FrontendAway if may_pass else click.ClickException)(
            f"{self.url} answered {status}: {cause}{hint}"
        )

    def _batch(self, fields: Any) -> RemoteBatch:
        batch = self._shaped(fields, RemoteBatch)
        batch.whole = fields
        return batch

    def _shaped(self, fields: Any, shape: type[_Result]) -> _Result:
        try:
            return msgspec.convert(fields, shape)
        except msgspec.ValidationError:
            raise self._not_the_api() from None

    def _not_the_api(self) -> click.ClickException:
        return click.ClickException(f"{self.url} does not answer as OpenAI's Batch API does")

    def _safe(self, text: str) -> str:
        """Makes a server's words fit to print. Some servers repeat a key that they refuse."""
        return printable(
            re.sub(rf"(?<![\w-]){re.escape(self._key)}(?![\w-])", "KEY", text) if self._key else text
        )


def _base_url(url: str) -> str:
    """Takes a frontend's address with or without its scheme and its /v1."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query:  # It is not repeated, since it may hold a secret.
        raise click.BadParameter("write it like http://HOST:PORT/v1, without a login", param_hint="--url")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/v1"


def _part(name: str) -> str:
    return quote(name, safe="", errors="replace")


def _opened(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
