"""Which tenant a JWT is from. A signature is checked once, and the tenant at each request."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from hashlib import sha256
from time import time

from msgspec.structs import replace

from capq.admission import jwts
from capq.admission.issuer_keys import FetchKeys, IssuerKeys, issuer_away
from capq.admission.jwts import BadSignature, BadToken, Claims
from capq.protocol.messages import Issuer, TenantInfo
from capq.session.routes import RouteTable

MAX_VERIFIED_BYTES = 8 << 20  # Of the tokens whose claims are kept, which is about 10,000 of them.


class KeysAwaited(Exception):
    """A token cannot be judged until its issuer's keys have been fetched, which has been asked for."""

    def __init__(self, fetched: asyncio.Event) -> None:
        super().__init__()
        self.fetched = fetched


class Issuers:
    """The keys of the route table's issuers, and the tokens that they have been found to sign."""

    def __init__(self, routes: RouteTable, fetch: FetchKeys) -> None:
        self._routes = routes
        self._fetch = fetch
        self._keys: dict[str, IssuerKeys] = {}
        self._verified: OrderedDict[bytes, tuple[Claims, int]] = OrderedDict()  # With the token's length.
        self._verified_bytes = 0
        self._is_closed = False

    def routes_changed(self) -> None:
        wanted = {} if self._is_closed else self._routes.issuers
        for name, keys in list(self._keys.items()):
            if (settings := wanted.get(name)) == keys.settings:
                continue
            self._forget_tokens()
            if settings and _source(settings) == _source(keys.settings):
                keys.settings = settings  # Its keys stay, since it may be away just now.
            else:
                self._keys.pop(name).close()
        for name in wanted.keys() - self._keys.keys():
            self._keys[name] = IssuerKeys(wanted[name], self._fetch, self._forget_tokens)

    def close(self) -> None:
        self._is_closed = True
        self.routes_changed()

    def identify(self, token: bytes, asked_at: float) -> tuple[TenantInfo, str]:
        """Gives the tenant, and the id for its usage. Raises BadToken, KeysAwaited and HttpError.

        `asked_at` is when this request first raised KeysAwaited, or infinity.
        """
        digest = sha256(token).digest()
        if known := self._verified.get(digest):
            claims = known[0]
        else:
            claims = self._verify(token, asked_at)
            self._remember(digest, claims, len(token))
        if claims.good_until <= time():
            raise BadToken("has expired")
        for name in claims.tenants:
            if tenant := self._routes.tenants.get(name):
                return tenant, claims.key_id
        raise BadToken("names no known tenant")

    def _verify(self, token: bytes, asked_at: float) -> Claims:
        name, key_id = jwts.claimed_signer(token)
        if not (issuer := self._keys.get(name)):
            raise BadToken("is from no known issuer")
        keys = [each for each in issuer.keys if each.id == key_id or not (key_id and each.id)]
        try:
            return jwts.verify(token, issuer.settings, keys)
        except BadSignature:
            # Its key may be new. Only a fetch that began after the token came can rule that out.
            if key_id and any(each.id == key_id for each in keys):
                raise
            if issuer.as_of < asked_at:
                raise KeysAwaited(issuer.ask_for_fetch()) from None
            if issuer.trouble:
                raise issuer_away() from None
            raise

    def _remember(self, digest: bytes, claims: Claims, length: int) -> None:
        self._verified[digest] = claims, length
        self._verified_bytes += length
        while self._verified_bytes > MAX_VERIFIED_BYTES:
            _, (_, oldest_length) = self._verified.popitem(last=False)
            self._verified_bytes -= oldest_length

    def _forget_tokens(self) -> None:
        self._verified.clear()
        self._verified_bytes = 0


def _source(settings: Issuer) -> Issuer:
    """Keeps the settings that say where its keys come from."""
    return replace(settings, audience=(), tenant_claim="")
