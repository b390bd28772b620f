"""An identity provider on loopback, which signs tokens and publishes its keys."""

import asyncio
import itertools
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from testbed.sockets import LOOPBACK

_NEW_KEY = {
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}
_numbers = itertools.count(1)


class Key:
    def __init__(self, algorithm="ES256"):
        self.id = f"key-{next(_numbers)}"
        self.algorithm = algorithm
        self.private = _NEW_KEY[algorithm]()
        to_jwk = jwt.get_algorithm_by_name(algorithm).to_jwk
        self.signer = jwt.PyJWK(to_jwk(self.private, as_dict=True))
        self.jwk = to_jwk(self.private.public_key(), as_dict=True) | {"kid": self.id}


class Issuer:
    def __init__(self):
        self.key = Key()
        self.published = [self.key.jwk]
        self.configuration = {}  # Overrides what its OpenID configuration says.
        self.instead = None  # Makes the answer that is given in place of the keys.
        self.answers = asyncio.Event()  # While it is clear, fetches hang.
        self.answers.set()
        self.fetches = []  # The `authorization` header of each fetch of the keys.

    async def start(self, tls=None):
        application = web.Application()
        application.router.add_get("/.well-known/openid-configuration", self._configuration)
        application.router.add_get("/keys", self._keys)
        self._runner = web.AppRunner(application, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, ssl_context=tls).start()
        self.url = f"{'https' if tls else 'http'}://{LOOPBACK}:{self._runner.addresses[0][1]}"
        return self

    async def close(self):
        self.answers.set()
        await self._runner.cleanup()

    def settings(self, **changes):
        return {"issuer": self.url, "audience": "capq", "tenant_claim": "team"} | changes

    def claims(self, **changes):
        """None leaves a claim out."""
        usual = {"iss": self.url, "aud": "capq", "exp": time.time() + 3600, "sub": "ann", "team": "red"}
        return {name: value for name, value in (usual | changes).items() if value is not None}

    def token(self, key=None, *, kid=None, **changes):
        key = key or self.key
        headers = {} if kid == "" else {"kid": kid or key.id}
        return jwt.encode(self.claims(**changes), key.signer, key.algorithm, headers)

    async def _configuration(self, _):
        return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"} | self.configuration)

    async def _keys(self, request):
        self.fetches.append(request.headers.get("authorization"))
        await self.answers.wait()
        return self.instead() if self.instead else web.json_response({"keys": self.published})
