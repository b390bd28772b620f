"""llm-engine's formats: the envelope around a request, and the wrapping around an answer.

The JSON is the standard library's, as in llm-engine: clients get `json.dumps` strings, and may send NaN.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from capq.apis.errors import HttpError
from capq.forwarder.settings import Service, SyncService

_SERIALIZE = "serialize_results_as_string"
_compact = json.JSONEncoder(separators=(",", ":")).encode


class Auth(msgspec.Struct):
    kind: Literal["basic", "mtls"]
    username: str = ""
    password: str = ""


class _Fields(msgspec.Struct):
    callback_url: str | None = None
    callback_auth: Auth | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Envelope:
    document: dict[str, Any]
    callback_url: str | None
    callback_auth: Auth | None
    asks_for_stream: bool
    asks_for_string: bool | None

    @classmethod
    def parse(cls, body: bytes) -> Envelope:
        """Parses a request's body. Raises HttpError."""
        try:
            document = json.loads(body)
            fields = msgspec.convert(document, _Fields)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise _invalid(f'expected JSON such as {{"args": {{...}}}}: {error}') from None
        args = document["args"] if isinstance(document.get("args"), dict) else {}
        try:
            asks_for_string = msgspec.convert(args.get(_SERIALIZE), bool | None, strict=False)
        except msgspec.ValidationError:
            raise _invalid(f"args.{_SERIALIZE} must be true or false") from None
        return cls(
            document, fields.callback_url, fields.callback_auth, bool(args.get("stream")), asks_for_string
        )

    def payload(self, service: Service) -> bytes:
        """Returns the body to send to the service."""
        return encode(
            self.document.get("args", self.document) if service.model_engine_unwrap else self.document
        )

    def wants_string(self, service: Service) -> bool:
        return service.serialize_results_as_string if self.asks_for_string is None else self.asks_for_string


def wrap_answer(service: SyncService, as_string: bool, status: int, body: bytes) -> Any:
    """Wraps the service's answer. Raises ValueError or RecursionError if the body is not JSON."""
    body = body.strip() or b"null"
    if not service.wrap_response:
        return _parse(body)
    wrapped = {"result": json.dumps(json.loads(body)) if as_string else _parse(body)}
    return wrapped | {"status_code": status} if service.forward_http_status_in_body else wrapped


def wrap_event(as_string: bool, data: bytes) -> bytes:
    return b"data: %b\r\n\r\n" % _with_key("result", data, as_string)


def wrap_error(body: bytes) -> bytes:
    return _with_key("detail", body, as_string=False)


def encode(document: object) -> bytes:
    return _compact(document).encode()


def _with_key(key: str, data: bytes, as_string: bool) -> bytes:
    """Encodes `{key: data}`, with the data as JSON if it parses and as text otherwise."""
    text = data.decode(errors="replace")
    try:
        return encode({key: text if as_string else _parse(text)})
    except (ValueError, RecursionError):
        return encode({key: text})


def _parse(text: str | bytes) -> Any:
    return json.loads(text, parse_constant=lambda _: None)  # NaN would make the whole answer invalid JSON.


def _invalid(cause: str) -> HttpError:
    return HttpError(422, "bad_envelope", cause)
