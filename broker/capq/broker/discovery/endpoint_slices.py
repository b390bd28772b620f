"""Replicas from a Kubernetes Service: lists its EndpointSlices, and then watches them.

Answers are read with msgspec: the client's own models are far too slow to build on the broker's loop.
"""

from __future__ import annotations

import random
from collections.abc import Iterable
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
import anyio
import msgspec

from capq.broker.discovery.source import Answers, DiscoveryError, Found, at_ip, by_key
from capq.broker.kubernetes import KubernetesError, api_client, own_namespace
from capq.config.discovery import KubernetesService
from capq.config.pools import ReplicaConfig

CALL_S = 10
WATCH_S = (30, 45)  # The server ends each watch within this range, so a dead connection is soon noticed.
PAUSE_S = 0.1  # This batches a burst of events, and avoids a busy loop if every watch ends at once.


class _Object(msgspec.Struct, rename="camel"):
    pass


class _Metadata(_Object):
    name: str = ""
    resource_version: str = ""


class _Conditions(_Object):
    ready: bool | None = None  # Kubernetes says to treat an unknown state as ready.
    serving: bool | None = None
    terminating: bool | None = None


class _Endpoint(_Object):
    addresses: list[str]
    conditions: _Conditions = msgspec.field(default_factory=_Conditions)
    target_ref: _Metadata | None = None
    zone: str | None = None


class _Port(_Object):
    name: str | None = None
    port: int | None = None
    protocol: str | None = "TCP"


class Slice(_Object):
    metadata: _Metadata
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class _List(_Object):
    metadata: _Metadata
    items: list[Slice] | None = None


class _Event(_Object):
    type: str
    object: msgspec.Raw


class _Status(_Object):
    code: int = 0


class _Expired(Exception):
    """The server no longer has the changes since our version."""


async def follow_service(settings: KubernetesService) -> Answers:
    namespace = settings.namespace or own_namespace()
    try:
        async with api_client() as client:
            watch = _SliceWatch(client, settings, namespace)
            while True:
                await watch.list()
                yield watch.replicas()
                with suppress(_Expired):
                    while True:
                        async with aclosing(watch.changes()) as changes:
                            async for found in changes:
                                yield found
                        await anyio.sleep(PAUSE_S)
                await anyio.sleep(PAUSE_S)
    except KubernetesError as error:
        raise DiscoveryError(str(error)) from None
    except aiohttp.ClientSSLError:
        raise DiscoveryError("the Kubernetes API's certificate was not accepted") from None
    except (aiohttp.ClientError, OSError):
        raise DiscoveryError("the Kubernetes API cannot be reached, or stopped answering") from None
    except msgspec.MsgspecError:
        raise DiscoveryError("the Kubernetes API answered with something other than EndpointSlices") from None


class _SliceWatch:
    def __init__(self, client: Any, settings: KubernetesService, namespace: str) -> None:
        from kubernetes_asyncio.client import DiscoveryV1Api

        self._api: Any = DiscoveryV1Api(client)
        self._settings = settings
        self._namespace = namespace
        self._slices: dict[str, Slice] = {}
        self._version = ""

    def replicas(self) -> Found:
        return replicas_in(self._slices.values(), self._settings, self._namespace)

    async def list(self) -> None:
        async with await self._ask(CALL_S) as answer:
            if answer.status != HTTPStatus.OK:
                raise self._refusal(answer.status)
            listing = msgspec.json.decode(await answer.read(), type=_List)
        self._slices = {each.metadata.name: each for each in listing.items or ()}
        self._version = listing.metadata.resource_version

    async def changes(self) -> Answers:
        """Yields the replicas after each change, until the server ends the watch. Raises _Expired."""
        seconds = random.randint(*WATCH_S)
        options = {"resource_version": self._version, "timeout_seconds": seconds}
        request = self._ask(seconds + CALL_S, watch=True, allow_watch_bookmarks=True, **options)
        async with await request as answer:
            if answer.status != HTTPStatus.OK:
                raise _Expired if answer.status == HTTPStatus.GONE else self._refusal(answer.status)
            rest = b""
            async for data in answer.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                if sum(self._apply(msgspec.json.decode(line, type=_Event)) for line in lines):
                    yield self.replicas()
                    await anyio.sleep(PAUSE_S)

    def _apply(self, event: _Event) -> bool:
        """Applies one watch event, and says whether a slice changed."""
        if event.type == "ERROR":
            code = msgspec.json.decode(event.object, type=_Status).code
            raise _Expired if code == HTTPStatus.GONE else self._refusal(code)
        changed = msgspec.json.decode(event.object, type=Slice)
        self._version = changed.metadata.resource_version
        if event.type == "DELETED":
            self._slices.pop(changed.metadata.name, None)
        elif event.type != "BOOKMARK":
            self._slices[changed.metadata.name] = changed
        return event.type != "BOOKMARK"

    async def _ask(self, limit_s: float, **options: Any) -> aiohttp.ClientResponse:
        answer: aiohttp.ClientResponse = await self._api.list_namespaced_endpoint_slice(
            self._namespace,
            label_selector=f"kubernetes.io/service-name={self._settings.service}",
            _preload_content=False,
            _request_timeout=aiohttp.ClientTimeout(total=limit_s, connect=CALL_S),
            **options,
        )
        return answer

    def _refusal(self, status: int) -> DiscoveryError:
        if status == HTTPStatus.FORBIDDEN:
            needed = f"`list` and `watch` on endpointslices.discovery.k8s.io in namespace {self._namespace}"
            return DiscoveryError(f"the broker's Kubernetes account needs {needed}")
        if status == HTTPStatus.UNAUTHORIZED:
            return DiscoveryError("the Kubernetes API does not accept the broker's credentials")
        return DiscoveryError(f"the Kubernetes API answered {status}")


def replicas_in(slices: Iterable[Slice], settings: KubernetesService, namespace: str) -> Found:
    """Picks the ready pods, or else the terminating ones that still serve, as kube-proxy does."""
    filled = sorted((each for each in slices if each.endpoints), key=lambda each: each.address_type != "IPv4")
    served = [(each, port) for each in filled if (port := _port(each, settings))]
    if filled and not served:
        ports = sorted({f"{port.name or 'unnamed'} ({port.port})" for s in filled for port in s.ports or ()})
        offer = f"one of {', '.join(ports)}" if ports else "the pods' port number"
        raise DiscoveryError(f"set `port` for Service {settings.service} to {offer}")

    host_name = f"{settings.service}.{namespace}.svc"
    ready: list[ReplicaConfig] = []
    ending: list[ReplicaConfig] = []
    # A dual-stack pod is in two slices, so only its first address family counts. Endpoints that name no pod
    # share one entry.
    families: dict[str, str] = {}
    for each, port in served:
        for endpoint in each.endpoints or ():
            pod, conditions = endpoint.target_ref.name if endpoint.target_ref else "", endpoint.conditions
            is_ending = conditions.terminating and conditions.serving is not False
            is_ready = conditions.ready is not False and not conditions.terminating
            if not (endpoint.addresses and (is_ready or is_ending)):
                continue
            if families.setdefault(pod, each.address_type) == each.address_type:
                ip, zone = endpoint.addresses[0], endpoint.zone or ""
                replica = at_ip(settings.scheme, ip, port, "", host_name, name=pod, zone=zone)
                (ready if is_ready else ending).append(replica)
    return by_key(ready or ending)


def _port(of: Slice, settings: KubernetesService) -> int | None:
    wanted = settings.port
    ports = [port for port in of.ports or () if port.port and port.protocol == "TCP"]
    if wanted is None:
        return ports[0].port if len(ports) == 1 else None
    if not ports and wanted.isdecimal():  # A headless Service need not list its ports.
        return int(wanted)
    return next((port.port for port in ports if wanted in (port.name, str(port.port))), None)
