"""Which tenant a request is from. It needs only the route table, so it goes on while the broker is away."""

from __future__ import annotations

from hashlib import sha256
from ipaddress import IPv6Address, ip_address
from time import time
from typing import Final
from urllib.parse import unquote_to_bytes

from capq.admission.issuers import Issuers
from capq.admission.jwts import BadToken, is_jwt
from capq.apis.errors import HttpError
from capq.apis.http import Headers, Request, is_valid_header, without
from capq.config.frontend import FrontendConfig
from capq.protocol.messages import PRIORITIES, TenantInfo
from capq.session.routes import RouteTable

ANYONE: Final = TenantInfo(max_priority=PRIORITIES["high"])
"""The tenant of every request where no key is needed."""

KEY_PATH: Final = b"/-/key/"
_KEY_HEADERS: Final = frozenset([b"authorization", b"x-api-key"])


def with_key_from_path(request: Request, root_path: bytes) -> Request:
    """Moves the key in `/-/key/KEY/...` to a header, for clients that can be given nothing but a URL."""
    root = root_path if request.target.startswith(root_path + KEY_PATH) else b""
    if not request.target.startswith(root + KEY_PATH):
        return request
    path, mark, query = request.target[len(root + KEY_PATH) :].partition(b"?")
    key, _, rest = path.partition(b"/")
    header = b"authorization", b"Bearer " + unquote_to_bytes(key)
    request = request.with_target(root + b"/" + rest + mark + query)
    if is_valid_header(*header):
        request.headers = [*without(request.headers, header[:1]), header]
        request.fields = request.fields | dict([header])
    return request


def authenticate(
    routes: RouteTable, settings: FrontendConfig, request: Request, issuers: Issuers, asked_at: float
) -> tuple[TenantInfo, str, Headers]:
    """Gives the tenant, its key's id, and the headers without the key. Raises HttpError and KeysAwaited."""
    header = (settings.tenant_header or "").encode()
    named = _by_gateway(routes, settings, request, header)
    tenant, key_id = (named, "") if named else _by_key(routes, request.fields, issuers, asked_at)
    return tenant, key_id, without(request.headers, _KEY_HEADERS | {header} if header else _KEY_HEADERS)


def _by_gateway(
    routes: RouteTable, settings: FrontendConfig, request: Request, header: bytes
) -> TenantInfo | None:
    if header not in request.fields or not _is_gateway(settings, request.peer):
        return None
    # A gateway that appends its header would leave the client's own beside it.
    names = [value.decode(errors="replace") for name, value in request.headers if name == header]
    if len(names) != 1 or names[0] not in routes.tenants:
        raise HttpError(
            401, "unknown_tenant", f"the {settings.tenant_header} header must name one known tenant"
        )
    return routes.tenants[names[0]]


def _is_gateway(settings: FrontendConfig, peer: str) -> bool:
    if not peer:
        return False
    address = ip_address(peer)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return any(address in network for network in settings.gateways)


def _by_key(
    routes: RouteTable, fields: dict[bytes, bytes], issuers: Issuers, asked_at: float
) -> tuple[TenantInfo, str]:
    scheme, _, bearer = fields.get(b"authorization", b"").partition(b" ")
    keys = [key for key in (bearer.strip() * (scheme.lower() == b"bearer"), fields.get(b"x-api-key")) if key]
    cause = "the API key is not known" if keys else "an API key is needed, as a bearer token or in x-api-key"
    for key in keys:
        if (info := routes.keys.find(sha256(key).digest())) and (tenant := routes.tenants.get(info.tenant)):
            if not (info.expires_at and info.expires_at <= time()):
                return tenant, info.id
            cause = "the API key has expired"
    for key in keys:
        if routes.issuers and is_jwt(key):
            try:
                return issuers.identify(key, asked_at)
            except BadToken as error:
                cause = f"the token {error}"
    if routes.lacks_tenants:
        raise HttpError(503, "store_away", "the broker cannot read its store, so not all keys are known")
    raise HttpError(401, "invalid_api_key", cause)
