"""Calls that manage tenants and keys at run time."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from hashlib import sha256
from time import monotonic, time
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from grpc import StatusCode
from pydantic import BaseModel, TypeAdapter, ValidationError

from capq.broker.core import ROSTER_NEED
from capq.broker.errors import RpcError, store_errors
from capq.broker.rpc.arguments import invalid_setting, settings_in
from capq.broker.runtime import Runtime
from capq.broker.store import roster
from capq.config.document import Document
from capq.config.problems import explain
from capq.config.schema import MAX_TENANTS, why_misspelt
from capq.config.tenants import BudgetConfig, TenantConfig
from capq.config.values import KeyHash
from capq.limits.periods import LAST_TIME
from capq.protocol.key_shards import SHARDS
from capq.v1 import tenants_pb2 as pb

if TYPE_CHECKING:
    from sqlalchemy import Connection

MAX_KEYS = 1_000_000
MAX_TEXT_BYTES = 256
MAX_CAUSE_LENGTH = 600  # An error travels in a trailer, whose size is limited.
MAX_SETTINGS_LENGTH = 64 << 10
USUAL_PAGE_SIZE, MAX_PAGE_SIZE = 1000, 10_000
POLL_S = 0.005

_SECRET_SETTINGS = {"keys", "key_hashes", "cache_salt"}

log = logging.getLogger(__name__)
T = TypeVar("T")


class RosterMethods:
    def __init__(self, runtime: Runtime, session_s: float) -> None:
        self._runtime = runtime
        self._session_s = session_s  # By then a frontend has answered, or has expired.
        self._one_tenant_at_a_time = anyio.Lock()

    async def SetTenant(self, request: pb.SetTenantRequest) -> pb.SetTenantResponse:
        name, given = self._unconfigured(request.name), _given_settings(request.settings_json)
        pools = set(self._runtime.core.views.pool_settings())

        def change(connection: Connection) -> None:
            old = roster.tenant(connection, name)
            if old and request.must_be_new:
                raise RpcError(StatusCode.ALREADY_EXISTS, f"there is a tenant {name!r} already")
            if not old and request.must_exist:
                raise _no_tenant(name)
            if not old:
                if tenants >= MAX_TENANTS:
                    raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"there may be {MAX_TENANTS:,} tenants")
                roster.revoke_keys(connection, name, int(time()))  # An earlier tenant may have had the name.
            new = _laid_over(old or TenantConfig(), given)
            _check_spelling(set(new.pools).difference(old.pools if old else ()), pools)
            roster.set_tenant(connection, name, new)

        async with self._one_tenant_at_a_time:
            tenants = len(self._runtime.tenants())
            await self._store(change)
        log.info("Changed at run time: tenant %r was set", name)
        is_first = not (tenants or self._runtime.overlay.config.issuers)
        return pb.SetTenantResponse(frontends_behind=await self._until_told(), is_first=is_first)

    async def RemoveTenant(self, request: pb.RemoveTenantRequest) -> pb.RemoveTenantResponse:
        name = self._unconfigured(request.name)

        def change(connection: Connection) -> None:
            if not roster.tenant(connection, name):
                raise _no_tenant(name)
            roster.set_tenant(connection, name, None)
            roster.revoke_keys(connection, name, int(time()))

        async with self._one_tenant_at_a_time:
            opens_door = [*self._runtime.tenants()] == [name] and not self._runtime.overlay.config.issuers
            if opens_door and not request.allow_anyone:
                cause = f"{name!r} is the last tenant, and without tenants no request needs a key"
                raise RpcError(
                    StatusCode.FAILED_PRECONDITION, f"{cause}; pass --allow-anyone if you mean that"
                )
            await self._store(change)
        log.info("Changed at run time: tenant %r was removed", name)
        return pb.RemoveTenantResponse(frontends_behind=await self._until_told())

    async def ListTenants(self, _: pb.ListTenantsRequest) -> pb.ListTenantsResponse:
        self._check_readable()
        answer, configured = pb.ListTenantsResponse(), self._runtime.overlay.config.tenants
        for name, settings in sorted(self._runtime.tenants().items()):
            shown = settings.model_dump_json(exclude_defaults=True, exclude=_SECRET_SETTINGS)
            answer.tenants.add(name=name, settings_json=shown, is_configured=name in configured)
        return answer

    async def CreateKey(self, request: pb.CreateKeyRequest) -> pb.CreateKeyResponse:
        tenant, configured = _text("tenant", request.tenant), self._runtime.overlay.config.tenants
        secret = "" if request.key_hash else f"capq-{secrets.token_hex(24)}"
        digest = sha256(secret.encode()).hexdigest() if secret else _checked_hash(request.key_hash)
        if 0 < _time(request.expires_at) <= time():
            raise RpcError(StatusCode.INVALID_ARGUMENT, "that key would have expired already")
        key = {"id": f"key_{secrets.token_hex(8)}", "tenant": tenant, "label": _text("label", request.label)}
        times = {
            "created_at": int(time()),
            "expires_at": request.expires_at,
            "revoked_at": 0,
            "last_used_at": 0,
        }
        fields: roster.Key = key | times

        def change(connection: Connection) -> None:
            if tenant not in configured and not roster.tenant(connection, tenant):
                raise _no_tenant(tenant)
            if not secret and (
                roster.has_hash(connection, digest)
                or any(digest in t.all_key_hashes for t in configured.values())
            ):
                raise RpcError(StatusCode.ALREADY_EXISTS, "that key is known already, or has been revoked")
            if roster.live_keys_in_shard(connection, digest) > 1.1 * MAX_KEYS / SHARDS:
                raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"there may be {MAX_KEYS:,} keys; revoke some")
            roster.add_key(connection, fields, digest)

        await self._store(change)
        log.info("Changed at run time: key %s was made for tenant %r", key["id"], tenant)
        return pb.CreateKeyResponse(
            key=pb.Key(**fields), secret=secret, frontends_behind=await self._until_told()
        )

    async def SetKey(self, request: pb.SetKeyRequest) -> pb.SetKeyResponse:
        key_id = _text("id", request.id.strip())
        fields: roster.Key = {"label": _text("label", request.label)} if request.HasField("label") else {}
        if request.HasField("expires_at"):
            fields["expires_at"] = _time(request.expires_at)

        def change(connection: Connection) -> roster.Key:
            if not (key := roster.key(connection, key_id)):
                # The id is not quoted, since it may be the key itself.
                raise RpcError(StatusCode.NOT_FOUND, "no key has that id; `capq key list` shows the ids")
            revoked = {"revoked_at": key["revoked_at"] or int(time())} if request.revoke else {}
            roster.change_key(connection, key_id, fields | revoked)
            return key | fields | revoked

        key = await self._store(change)
        log.info("Changed at run time: key %s was %s", key_id, "revoked" if request.revoke else "set")
        return pb.SetKeyResponse(key=pb.Key(**key), frontends_behind=await self._until_told())

    async def ListKeys(self, request: pb.ListKeysRequest) -> pb.ListKeysResponse:
        size = min(request.page_size or USUAL_PAGE_SIZE, MAX_PAGE_SIZE)
        after, tenant = _text("page_token", request.page_token), _text("tenant", request.tenant)
        with store_errors():
            await self._runtime.store.write_all()  # That has the keys' last uses.
            keys = await self._runtime.store.ask(
                lambda connection: roster.keys_after(connection, after, tenant, size)
            )
        token = keys[-1]["id"] if len(keys) == size else ""
        return pb.ListKeysResponse(keys=[pb.Key(**key) for key in keys], next_page_token=token)

    def _unconfigured(self, name: str) -> str:
        if not _text("name", name) or name != name.strip():
            raise RpcError(StatusCode.INVALID_ARGUMENT, "a tenant needs a name, with no space around it")
        if name in self._runtime.overlay.config.tenants:
            cause = f"tenant {name!r} is in the broker's configuration; change it there, and send SIGHUP"
            raise RpcError(StatusCode.FAILED_PRECONDITION, cause)
        return name

    def _check_readable(self) -> None:
        if self._runtime.core.lacks_store:
            cause = self._runtime.store.trouble or "it is being read"
            raise RpcError(StatusCode.UNAVAILABLE, f"the store cannot be used: {cause}")

    async def _store(self, change: Callable[[Connection], T]) -> T:
        self._check_readable()
        if older := self._runtime.core.frontends_older_than(ROSTER_NEED):
            cause = f"frontend {older[0]} is too old for {ROSTER_NEED.setting}; upgrade all frontends first"
            raise RpcError(StatusCode.FAILED_PRECONDITION, cause)
        with store_errors():
            return await self._runtime.store.change_roster(change)

    async def _until_told(self) -> list[str]:
        """Waits until the frontends have all changes so far, and names those that were behind to the end."""
        core, ever_behind = self._runtime.core, set[str]()
        checkpoint = core.set_checkpoint()
        self._runtime.flush()
        with anyio.move_on_after(self._session_s + 1):
            # In recovery, more frontends may be on their way.
            while (behind := core.frontends_behind(checkpoint)) or core.recovering:
                ever_behind.update(behind)  # One whose session ends is no longer listed.
                await anyio.sleep(POLL_S)
        if not core.leads(monotonic()):
            raise RpcError(
                StatusCode.UNAVAILABLE, "it is stored, but this broker has since lost the election"
            )
        return sorted(ever_behind - set(core.frontends_at(checkpoint)))


def _given_settings(text: str) -> dict[str, Any]:
    if len(text) > MAX_SETTINGS_LENGTH:
        cause = f"a tenant's settings may have {MAX_SETTINGS_LENGTH:,} characters"
        raise RpcError(StatusCode.INVALID_ARGUMENT, cause)
    given = settings_in(text)
    if not {"keys", "key_hashes"}.isdisjoint(given):
        raise RpcError(StatusCode.INVALID_ARGUMENT, "keys are made by `capq key create`, and not set here")
    return given


def _laid_over(old: TenantConfig, given: dict[str, Any]) -> TenantConfig:
    if isinstance(budget := given.get("budget"), dict):
        kept = old.budget.model_dump(exclude_defaults=True) if old.budget else {}
        if budget.get("tokens") is not None or budget.get("spend") is not None:
            kept |= {"tokens": None, "spend": None}  # The new amount may be in the other unit.
        given = given | {"budget": _with_defaults_restored(kept | budget, BudgetConfig)}
    tree = _with_defaults_restored(old.model_dump(exclude_defaults=True) | given, TenantConfig)
    try:
        return TenantConfig.model_validate(tree)
    except ValidationError as error:
        cause = explain(error, Document({}), TenantConfig)
        raise RpcError(StatusCode.INVALID_ARGUMENT, cause[:MAX_CAUSE_LENGTH]) from None


def _with_defaults_restored(tree: dict[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """Drops the settings that are null. A misspelt one stays, so that it is refused."""
    return {key: value for key, value in tree.items() if value is not None or key not in section.model_fields}


def _check_spelling(named: set[str], pools: set[str]) -> None:
    for pool in sorted(named):
        if cause := why_misspelt(pool, pools):
            raise RpcError(StatusCode.INVALID_ARGUMENT, f"pools: {cause}")


def _no_tenant(name: str) -> RpcError:
    return RpcError(StatusCode.NOT_FOUND, f"there is no tenant {name!r}; `capq tenant add` makes one")


def _text(field: str, text: str) -> str:
    if len(text.encode()) > MAX_TEXT_BYTES or not text.isprintable():
        raise RpcError(
            StatusCode.INVALID_ARGUMENT, f"{field}: expected one line of at most {MAX_TEXT_BYTES} bytes"
        )
    return text


def _time(seconds: int) -> int:
    if not 0 <= seconds <= LAST_TIME:
        raise RpcError(StatusCode.INVALID_ARGUMENT, "expires_at: expected Unix seconds, before the year 9999")
    return seconds


def _checked_hash(text: str) -> str:
    try:
        return TypeAdapter(KeyHash).validate_python(text)
    except ValidationError as error:
        raise invalid_setting(error, "key_hash") from None
