"""The unary inspection calls for a browser, which has no gRPC: `GET /api/METHOD?field=value`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, cast

import anyio
import msgspec
from aiohttp import web
from anyio.lowlevel import checkpoint
from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from capq.broker.errors import RpcError
from capq.broker.observe.methods import InspectionMethods
from capq.broker.observe.observer import Observer
from capq.broker.pacer import in_turns
from capq.v1 import broker_pb2, usage_pb2

SHARED_FOR_S = 0.9  # a page asks every second, so many pages cost no more than one
MAX_SHARED = 32
ROWS_AT_ONCE = 500

_REQUESTS = {
    method.name: GetMessageClass(method.input_type)
    for method in broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods
    if hasattr(InspectionMethods, method.name) and not method.server_streaming
}


class JsonCalls:
    """Answers the calls one at a time, and shares each recent answer among the pages that ask."""

    def __init__(self, observer: Observer) -> None:
        self._now = observer.now
        self._methods = InspectionMethods(observer)
        self._shared: dict[str, tuple[float, bytes]] = {}  # by URL, oldest first
        self._one_at_a_time, self._one_report_at_a_time = anyio.Lock(), anyio.Lock()

    async def answer(self, request: web.Request) -> web.Response:
        if request.match_info["method"] == "GetUsage":
            return await self._report(request)
        url = request.path_qs
        async with self._one_at_a_time:
            stale_at, body = self._shared.get(url, (0.0, b""))
            if self._now() >= stale_at:
                self._shared.pop(url, None)
                stale_at = self._now() + SHARED_FOR_S
                answer = await self._call(request)
                await checkpoint()  # grants go on between the two halves of the work
                body = msgspec.json.encode(plain(answer))
                self._shared[url] = stale_at, body
                if len(self._shared) > MAX_SHARED:
                    del self._shared[next(iter(self._shared))]
        return web.Response(body=body, content_type="application/json")

    async def _report(self, request: web.Request) -> web.Response:
        """Answers beside the other calls, since the store may be slow. It is too large to keep for others."""
        async with self._one_report_at_a_time:  # Pages leave the store's other reader to the tenants.
            if request.transport is None:
                raise web.HTTPRequestTimeout  # Its page has gone on to another report.
            answer = await self._call(request)
            assert isinstance(answer, broker_pb2.GetUsageResponse)
            body = await in_turns(_encode_in_steps(answer.table))
        return web.Response(body=body, content_type="application/json")

    async def _call(self, request: web.Request) -> Message:
        method, query = request.match_info["method"], request.query.items()
        if method not in _REQUESTS:
            raise web.HTTPNotFound(text=f"the calls are: {', '.join(_REQUESTS)}")
        try:
            answer: Message = await getattr(self._methods, method)(_request(method, query))
        except ParseError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except RpcError as error:
            kind = web.HTTPNotFound if error.code is StatusCode.NOT_FOUND else web.HTTPBadRequest
            raise kind(text=str(error)) from None
        return answer


def _request(method: str, query: Iterable[tuple[str, str]]) -> Message:
    """Builds a request from a query. `filter.pool` is a field of a field, and a list repeats its key."""
    request = _REQUESTS[method]()
    for key, text in query:
        outer, dot, inner = key.partition(".")
        value = [text] if _is_list(cast("Descriptor", request.DESCRIPTOR), key) else text
        request.MergeFrom(ParseDict({outer: {inner: value} if dot else value}, type(request)()))
    return request


def _is_list(kind: Descriptor, key: str) -> bool:
    outer, dot, inner = key.partition(".")
    if not (field := kind.fields_by_name.get(outer)):
        return False
    if dot:
        return field.message_type is not None and _is_list(field.message_type, inner)
    return bool(field.default_value == [])


def _encode_in_steps(table: usage_pb2.UsageTable) -> Iterator[bytes | None]:
    """Yields None wherever the caller may let the broker work, and then the JSON of a GetUsageResponse."""
    pieces = []
    for start in range(0, len(table.rows), ROWS_AT_ONCE):
        pieces.append(msgspec.json.encode(_plain_list(table.rows[start : start + ROWS_AT_ONCE]))[1:-1])
        yield None
    yield b'{"table":{"start":%d,"end":%d,"rows":[%b]}}' % (table.start, table.end, b",".join(pieces))


def plain(message: Message) -> dict[str, Any]:
    """Gives every field by its name, and null for an absent one.

    It cannot be split between grants, and protobuf's MessageToDict takes four times as long.
    """
    defaults, converters = _layout(message.DESCRIPTOR)
    fields = defaults.copy()
    for field, value in message.ListFields():
        name = field.name
        fields[name] = converters[name](value) if name in converters else value
    return fields


@cache
def _layout(kind: Descriptor) -> tuple[dict[str, Any], dict[str, Callable[[Any], Any]]]:
    defaults: dict[str, Any] = {}
    converters: dict[str, Callable[[Any], Any]] = {}
    for field in kind.fields:
        default = field.default_value
        if default == []:  # the one sign of a repeated field that every version of protobuf has
            converters[field.name] = _plain_list if field.message_type else list
            if field.enum_type:
                converters[field.name] = partial(_names, field.enum_type)
        elif field.message_type:
            converters[field.name] = plain
        elif field.enum_type:
            names = {value.number: value.name for value in field.enum_type.values}
            default, converters[field.name] = names[0], names.get
        defaults[field.name] = None if field.has_presence else default
    return defaults, converters


def _names(kind: EnumDescriptor, numbers: Iterable[int]) -> list[str]:
    return [kind.values_by_number[each].name for each in numbers]


def _plain_list(messages: Iterable[Message]) -> list[dict[str, Any]]:
    return list(map(plain, messages))
