"""The types of setting values. Each takes the spellings that people type, and gives one canonical form."""

from __future__ import annotations

import os
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from capq.config.quantities import MAX_COUNT, seconds, size
from capq.net.addresses import at_address, broker_addresses, http_url, replica_url
from capq.net.proxies import proxy_setting

DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")  # Kubernetes names its objects so.
_HTTP_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def as_seconds(value: object) -> object:
    return seconds(value) if isinstance(value, str) else value


def as_bytes(value: object) -> object:
    return size(value) if isinstance(value, str) else value


def _path(text: str) -> str:
    text = text.strip()
    if re.search(r"[^!-~]|[#]|://", text):
        raise ValueError(f"expected a path such as /v1/rank, percent-encoded if need be, not {text!r}")
    return text if text.startswith("/") else f"/{text}"


def _prefix(text: str) -> str:
    return _path(text).removesuffix("/*").rstrip("/") or "/"


def _header_name(text: str) -> str:
    if not _HTTP_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a header name")
    return text.lower()


def _header_value(text: str) -> str:
    text = text.strip()
    if re.search(r"[^ -~\t]", text):
        raise ValueError("must be printable ASCII on one line")  # The value may be a key, so it is not shown.
    return text


def _api_key(text: str) -> str:
    if not (text := _header_value(text)):
        raise ValueError("must not be empty")
    return text


def _key_hash(text: str) -> str:
    text = text.strip().lower().removeprefix("sha256:").removesuffix("-").strip()
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError("expected the 64 hex digits of `printf %s KEY | sha256sum`")
    return text


def _host_name(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}", name := text.strip().rstrip(".").lower()):
        raise ValueError(f"expected a host name such as gpu.example.com, not {text[:80]!r}")
    return name


def _model_name(text: str) -> str:
    if not (text := text.strip()).isprintable() or not text:
        raise ValueError("expected a model's name, on one line")
    if "*" in text:
        raise ValueError(f"{text[:80]!r} must be one model's name, without a wildcard")
    return text


def _model_pattern(text: str) -> str:
    if "*" in (text := text.strip())[:-1]:
        raise ValueError(f"a wildcard may only end a name, as in claude-*, not {text[:80]!r}")
    return text if text == "*" else _model_name(text.removesuffix("*")) + "*" * text.endswith("*")


def _file(text: str) -> str:
    return os.path.expanduser(text.strip())  # noqa: PTH111 - a relative path must stay as it was typed


def listed(value: object) -> object:
    """Splits a text at commas and spaces, so that it can stand for a list."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


Seconds = Annotated[float, BeforeValidator(as_seconds), Field(ge=0, allow_inf_nan=False)]
Timer = Annotated[float, BeforeValidator(as_seconds), Field(gt=0, allow_inf_nan=False)]
Size = Annotated[int, BeforeValidator(as_bytes), Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Port = Annotated[int, Field(ge=0, le=65535)]
UrlPath = Annotated[str, AfterValidator(_path)]
PathPrefix = Annotated[str, AfterValidator(_prefix)]
PathPrefixes = Annotated[tuple[PathPrefix, ...], BeforeValidator(listed)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
HeaderValue = Annotated[str, AfterValidator(_header_value)]
ReplicaUrl = Annotated[str, AfterValidator(replica_url)]
ApiKey = Annotated[str, AfterValidator(_api_key)]
KeyHash = Annotated[str, AfterValidator(_key_hash)]
ModelName = Annotated[str, Field(max_length=256), AfterValidator(_model_name)]
ModelPattern = Annotated[str, Field(max_length=256), AfterValidator(_model_pattern)]
File = Annotated[str, AfterValidator(_file)]
HostName = Annotated[str, AfterValidator(_host_name)]
HttpUrl = Annotated[str, AfterValidator(http_url)]
Address = Annotated[str, AfterValidator(lambda text: at_address("http://host", text).removeprefix("http://"))]
Proxy = Annotated[str, AfterValidator(proxy_setting)]
BrokerAddresses = Annotated[str, AfterValidator(lambda text: ",".join(broker_addresses(text)))]
