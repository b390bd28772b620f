"""The election's store in etcd, called through the JSON gateway on its client port.

The leader is whoever made the key NAME/leader, which lives as long as its etcd lease. Renewals and
polls write nothing, so an election does not grow etcd's history.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct, field

from capq.broker.changes.storage import Stored, StoreError
from capq.broker.election.store import Holder
from capq.config.election import ElectionTarget, EtcdAccess
from capq.net.tls import client_context


class _Entry(Struct):
    """The value of one key. The gateway writes numbers as strings, and leaves out those that are zero."""

    value: str = ""
    lease: str = "0"
    mod_revision: str = "0"


class _EtcdAnswer(Struct):
    """The answer to any call, with only the fields that capq reads."""

    header: Any = None
    id: str = field(default="", name="ID")
    ttl: str = field(default="0", name="TTL")
    kvs: list[_Entry] = []
    succeeded: bool = False
    token: str = ""
    result: _EtcdAnswer | None = None  # A streaming call wraps each answer in this field.
    message: str = ""
    error: Any = None  # It is text or an object, depending on the call and on etcd's version.


class EtcdStore:
    def __init__(
        self, target: ElectionTarget, access: EtcdAccess, identity: str, lease_s: int, timeout_s: float
    ) -> None:
        self._endpoints = target.places
        self._endpoint = 0  # the one to try first
        self._access = access
        self._identity = identity
        self._lease_s = lease_s
        self._leader_key = _encoded(f"{target.name}/leader".encode())
        self._changes_key = _encoded(f"{target.name}/changes".encode())
        self._lease = self._token = ""
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout_s))

    async def claim(self) -> Holder:
        if self._lease:
            renewal = (await self._call("lease/keepalive", ID=self._lease)).result
            if renewal is None or renewal.ttl.startswith(("0", "-")):
                self._lease = ""
        # The key is read even after a renewal: someone may have deleted it, and only a read needs a quorum.
        if leader := await self._get(self._leader_key):
            if leader.lease != self._lease:
                self._lease = ""
            return Holder(b64decode(leader.value).decode(errors="replace"), is_us=bool(self._lease))
        self._lease = self._lease or (await self._call("lease/grant", TTL=self._lease_s)).id
        is_free = {"key": self._leader_key, "target": "CREATE", "create_revision": 0}
        put = {"key": self._leader_key, "value": _encoded(self._identity.encode()), "lease": self._lease}
        return Holder(self._identity, is_us=True) if await self._put_if([is_free], put) else Holder("")

    async def resign(self) -> None:
        lease, self._lease = self._lease, ""
        if lease:
            await self._call("lease/revoke", ID=lease)

    async def read(self) -> Stored:
        entry = await self._get(self._changes_key) or _Entry()
        return Stored(b64decode(entry.value), entry.mod_revision)

    async def write(self, data: bytes, version: str) -> bool:
        is_ours = {"key": self._leader_key, "target": "LEASE", "lease": self._lease}
        is_unchanged = {"key": self._changes_key, "target": "MOD", "mod_revision": version}
        put = {"key": self._changes_key, "value": _encoded(data)}
        return bool(self._lease) and await self._put_if([is_ours, is_unchanged], put)

    async def close(self) -> None:
        await self._http.close()

    async def _get(self, key: str) -> _Entry | None:
        return next(iter((await self._call("kv/range", key=key)).kvs), None)

    async def _put_if(self, equalities: list[dict[str, Any]], put: dict[str, Any]) -> bool:
        return (await self._call("kv/txn", compare=equalities, success=[{"request_put": put}])).succeeded

    async def _call(self, path: str, **request: Any) -> _EtcdAnswer:
        """Tries the endpoints in turn until one answers. Every call is safe to repeat."""
        causes = {}
        first, count = self._endpoint, len(self._endpoints)
        for attempt in range(count + bool(self._token)):  # An expired token costs one more attempt.
            endpoint = self._endpoints[(first + attempt) % count]
            try:
                if self._access.user and not self._token:
                    login = {"name": self._access.user, "password": self._access.password}
                    self._token = (await self._post(endpoint, "auth/authenticate", login)).token
                return await self._post(endpoint, path, request)
            except StoreError as error:
                causes[endpoint] = f"etcd at {endpoint} {error}"
                self._endpoint, self._token = (first + attempt + 1) % count, ""
        raise StoreError("; ".join(sorted(causes.values())))

    async def _post(self, endpoint: str, path: str, request: dict[str, Any]) -> _EtcdAnswer:
        files = self._access.tls.files
        try:
            async with self._http.post(
                f"{'https' if any(files) else 'http'}://{endpoint}/v3/{path}",
                data=msgspec.json.encode(request),
                headers={"authorization": self._token} if self._token else {},
                ssl=client_context(files, "http/1.1") if any(files) else True,
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except TimeoutError:
            raise StoreError("did not answer in time") from None
        except (aiohttp.ClientError, OSError) as error:
            cause = getattr(error, "os_error", error)
            raise StoreError(f"cannot be reached ({str(cause) or type(cause).__name__})") from None
        try:
            answer = msgspec.json.decode(body, type=_EtcdAnswer)
        except msgspec.MsgspecError:
            answer = _EtcdAnswer()
        if answer.header or answer.result:
            return answer
        if answer.message or answer.error:
            raise StoreError(f"said: {answer.message or answer.error}")
        text = body[:200].decode(errors="replace").strip()
        raise StoreError(f"answered {response.status} {text!r}, not as its JSON gateway does")


def _encoded(data: bytes) -> str:
    return b64encode(data).decode()
