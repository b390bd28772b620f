"""The election's store in Kubernetes: a Lease, as in client-go, and a Secret, since changes may hold keys.

The API server never ends a Lease. A standby takes it once it has seen it unchanged for its duration by
the standby's own clock, so no two clocks need to agree on the time of day.
"""

from __future__ import annotations

import secrets
from base64 import b64decode, b64encode
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from posixpath import basename, dirname
from time import monotonic
from typing import TYPE_CHECKING, Any

import aiohttp
import anyio
import msgspec

from capq.broker.changes.storage import Stored, StoreError
from capq.broker.election.store import Holder
from capq.broker.kubernetes import KubernetesError, api_client
from capq.config.election import ElectionTarget

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient

ApiObject = dict[str, Any]

CHANGES_KEY = "changes.json"
WRITE_ANNOTATION = "capq/write"


class KubernetesStore:
    def __init__(self, target: ElectionTarget, identity: str, lease_s: int, timeout_s: float) -> None:
        (namespace,) = target.places
        self._lease_path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{target.name}"
        self._secret_path = f"/api/v1/namespaces/{namespace}/secrets/{target.name}-changes"
        self._identity = identity
        self._lease_s = lease_s
        self._timeout_s = timeout_s
        self._seen: ApiObject | None = None  # the Lease's spec
        self._seen_at = 0.0
        self._client: ApiClient | None = None
        self._connecting = anyio.Lock()
        self._connection = AsyncExitStack()

    async def claim(self) -> Holder:
        lease = await self._get(self._lease_path)
        spec = lease.get("spec") or {}
        if spec != self._seen:
            self._seen, self._seen_at = spec, monotonic()
        holder, now = spec.get("holderIdentity") or "", datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        renewal = {"holderIdentity": self._identity, "leaseDurationSeconds": self._lease_s, "renewTime": now}
        if holder != self._identity:
            if holder and monotonic() < self._seen_at + spec.get("leaseDurationSeconds", self._lease_s):
                return Holder(holder)
            renewal |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        is_ours = await self._put(self._lease_path, lease | {"spec": spec | renewal})
        return Holder(self._identity, is_us=True) if is_ours else Holder("")

    async def resign(self) -> None:
        # A renewal that was cancelled may land between the read and the write.
        while self._seen is not None and self._is_ours(lease := await self._get(self._lease_path)):
            del lease["spec"]["holderIdentity"]
            if await self._put(self._lease_path, lease):
                return

    async def read(self) -> Stored:
        secret = await self._get(self._secret_path)
        return Stored(b64decode(secret.get("data", {}).get(CHANGES_KEY) or ""), _version(secret))

    async def write(self, data: bytes, version: str) -> bool:
        # No transaction spans two objects, so the Secret is read before the Lease is checked. A new leader
        # writes the Secret before it trusts it, so this write either comes first or is refused.
        secret = await self._get(self._secret_path)
        if _version(secret) != version or not self._is_ours(await self._get(self._lease_path)):
            return False
        # The random annotation forces a new version even if the data is the same.
        secret["metadata"].setdefault("annotations", {})[WRITE_ANNOTATION] = secrets.token_hex(8)
        secret.setdefault("data", {})[CHANGES_KEY] = b64encode(data).decode()
        return await self._put(self._secret_path, secret)

    async def close(self) -> None:
        self._client = None
        await self._connection.pop_all().aclose()

    def _is_ours(self, lease: ApiObject) -> bool:
        return bool((lease.get("spec") or {}).get("holderIdentity") == self._identity)

    async def _get(self, path: str) -> ApiObject:
        """Reads an object. One that does not exist comes back empty, with no version."""
        return await self._call("GET", path, None, none_on=404) or {"metadata": {"name": basename(path)}}

    async def _put(self, path: str, document: ApiObject) -> bool:
        """Creates or replaces an object. Returns False if someone else has written it since it was read."""
        method, path = ("PUT", path) if _version(document) else ("POST", dirname(path))
        return await self._call(method, path, document, none_on=409) is not None

    async def _call(self, method: str, path: str, body: ApiObject | None, none_on: int) -> ApiObject | None:
        try:
            client = await self._connected()
            with anyio.fail_after(self._timeout_s):
                response = await client.call_api(
                    path,
                    method,
                    header_params={"Accept": "application/json", "Content-Type": "application/json"},
                    body=body,
                    auth_settings=["BearerToken"],
                    _preload_content=False,
                )
                async with response:
                    answer = await response.read()
        except KubernetesError as error:
            raise StoreError(str(error)) from None
        except TimeoutError:
            raise StoreError("the Kubernetes API did not answer in time") from None
        except Exception as error:  # The library's hooks that renew credentials may raise anything.
            await self.close()  # The next call reloads the certificate authority, which may have changed.
            cause = error if isinstance(error, aiohttp.ClientError | OSError) else type(error).__name__
            raise StoreError(f"the Kubernetes API cannot be reached ({cause})") from None
        if response.status == none_on:
            return None
        if response.status == 401:
            await self.close()  # The next call reloads the credentials, which may have expired.
        try:
            document = msgspec.json.decode(answer, type=ApiObject)
        except msgspec.MsgspecError:
            raise StoreError(f"the Kubernetes API answered {response.status} without JSON") from None
        if response.status >= 300 or "metadata" not in document:
            raise StoreError(f"the Kubernetes API said: {document.get('message', response.status)}")
        return document

    async def _connected(self) -> ApiClient:
        async with self._connecting:
            self._client = self._client or await self._connection.enter_async_context(api_client())
            return self._client


def _version(document: ApiObject) -> str:
    return str(document["metadata"].get("resourceVersion", ""))
