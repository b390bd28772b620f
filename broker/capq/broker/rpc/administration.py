"""Calls that change pools and replicas at run time."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from pydantic import ValidationError

from capq.broker.changes.record import Unreadable
from capq.broker.changes.storage import StoreError
from capq.broker.changes.stored import TooLarge
from capq.broker.errors import RpcError
from capq.broker.exposure import Exposed
from capq.broker.overlay import Overlay
from capq.broker.rpc.arguments import canonical_url, invalid_setting, settings_in
from capq.broker.runtime import Runtime
from capq.config.pools import DEFAULT_POOL, PoolConfig
from capq.net.addresses import replica_key
from capq.v1 import broker_pb2 as pb

_LOGGED_SETTINGS = ("capacity", "device", "drained", "role", "route_prefix")

log = logging.getLogger(__name__)


class AdministrationMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._views = runtime.core.views

    async def SetReplica(self, request: pb.SetReplicaRequest) -> pb.SetReplicaResponse:
        url = canonical_url(request.url)
        if request.move and not request.drained:
            raise RpcError(StatusCode.INVALID_ARGUMENT, "`move` needs `drained: true`")

        settings = _given(request, "capacity", "drained", "api_key", "role", "device")

        def change(overlay: Overlay) -> None:
            pools = self._pools_with(url, request.pool, must_exist=request.must_exist)
            if not pools and not request.pool and not self._views.pool_settings():
                overlay.set_pool(DEFAULT_POOL, {})
                pools = [DEFAULT_POOL]
            for pool in pools or [self._existing_pool(request.pool)]:
                overlay.set_replica(pool, {"url": url} | settings)
                if "device" in settings or "role" in settings:
                    _check_device(overlay.pools()[pool], url)

        await self._apply(change, f"replica {url} was set{_shown(settings)}")
        if request.move:
            self._runtime.core.evacuate(url)
            self._runtime.flush()
        return pb.SetReplicaResponse()

    async def RemoveReplica(self, request: pb.RemoveReplicaRequest) -> pb.RemoveReplicaResponse:
        url = canonical_url(request.url)

        def change(overlay: Overlay) -> None:
            for pool in self._pools_with(url, request.pool, must_exist=True):
                overlay.remove_replica(pool, url)

        await self._apply(change, f"replica {url} was removed")
        return pb.RemoveReplicaResponse()

    async def SetPool(self, request: pb.SetPoolRequest) -> pb.SetPoolResponse:
        name = self._existing_pool(request.name) if request.must_exist else request.name
        settings = settings_in(request.settings_json)
        settings |= _given(request, "capacity", "route_prefix", "drained")

        def change(overlay: Overlay) -> None:
            overlay.set_pool(self._existing_pool(name) if request.must_exist else name, settings)

        await self._apply(change, f"pool {name!r} was set{_shown(settings)}")
        return pb.SetPoolResponse()

    async def RemovePool(self, request: pb.RemovePoolRequest) -> pb.RemovePoolResponse:
        if not (name := request.name):
            raise RpcError(StatusCode.INVALID_ARGUMENT, "name the pool to remove")
        what = f"pool {name!r} was removed"
        await self._apply(lambda overlay: overlay.remove_pool(self._existing_pool(name)), what)
        return pb.RemovePoolResponse()

    async def _apply(self, change: Callable[[Overlay], None], what: str) -> None:
        """Applies a change, or raises RpcError. `change` runs more than once: first on drafts."""
        try:
            has_changed = await self._runtime.change(change)
        except ValidationError as error:
            raise invalid_setting(error) from None
        except StoreError as error:
            raise RpcError(StatusCode.UNAVAILABLE, f"not changed, since it was not stored: {error}") from None
        except TooLarge as error:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"not changed: {error}") from None
        except Exposed as error:
            raise RpcError(StatusCode.FAILED_PRECONDITION, f"not changed: {error}") from None
        except Unreadable as error:
            cause = f"not changed, since that would overwrite the stored changes: {error}"
            raise RpcError(StatusCode.FAILED_PRECONDITION, cause) from None
        if has_changed:
            log.info("Changed at run time: %s", what)

    def _existing_pool(self, name: str) -> str:
        pools = self._views.pool_settings()
        if name in pools or (not name and len(pools) == 1):
            return name or next(iter(pools))
        cause = f"there is no pool {name[:256]!r}" if name else "name a pool"
        raise RpcError(StatusCode.NOT_FOUND, f"{cause}; the pools are: {', '.join(pools) or 'none'}")

    def _pools_with(self, url: str, only: str, *, must_exist: bool) -> list[str]:
        replica = self._views.replica(url, monotonic())
        pools = [name for name in replica.pools if only in ("", name)] if replica else []
        if must_exist and not pools:
            where = f"pool {self._existing_pool(only)!r} has no" if only else "no pool has the"
            raise RpcError(StatusCode.NOT_FOUND, f"{where} replica {url}")
        return pools


def _check_device(pool: PoolConfig, url: str) -> None:
    """Raises ValidationError if a replica may not have its device, given its pool and its role."""
    if own := [each for each in pool.replicas if each.device and replica_key(each.url) == replica_key(url)]:
        PoolConfig.model_validate({"protocol": pool.protocol, "provider": pool.provider, "replicas": own})


def _given(request: Message, *names: str) -> dict[str, Any]:
    return {name: getattr(request, name) for name in names if request.HasField(name)}


def _shown(settings: dict[str, Any]) -> str:
    """Describes a change for the log. It leaves out the settings that may hold a key."""
    shown = ", ".join(f"{name}={settings[name]!r}" for name in _LOGGED_SETTINGS if name in settings)
    return f" ({shown})" if shown else ""
