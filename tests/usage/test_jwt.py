"""JWTs as keys. A test that changes an issuer has one of its own, so that all can share a stack."""

import asyncio
import base64
import hmac
import json
import re
import time
from collections import defaultdict

import pytest
from aiohttp import web
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import ValidationError

from capq.admission.issuer_keys import PAUSE_S
from capq.admission.jwts import LEEWAY_S, MAX_SUBJECT_LENGTH
from capq.config.issuers import IssuerConfig
from capq.frontend.jwks import MAX_ANSWER_BYTES
from testbed.certificates import Authority
from testbed.tenants import bearer, reload, signed, start, with_keys
from testbed.waiting import eventually
from tests.usage.issuer import Issuer, Key

pytestmark = pytest.mark.anyio

RSA, EDWARDS, SECRET = Key("RS256"), Key("EdDSA"), b"a shared secret that an issuer has published"
FAULTS = {
    "redirect": "answered 302",
    "huge": "gave more than",
    "page": "is no JWKS",
    "impostor": "configuration is that of",
    "untrusted": "certificate",
}


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def by_hand(header, claims, secret=None):
    text = ".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
    return f"{text}.{encoded(hmac.digest(secret, text.encode(), 'sha256')) if secret else ''}"


@pytest.fixture(scope="module")
async def issuers(shared_lab):
    """Gives them by name, each with its settings in `listed`."""
    authority, token_file = Authority(shared_lab.directory), shared_lab.directory / "token"
    token_file.write_text("MARKER-own-token\n")
    names = "main nested url rotating failing hanging pointing elsewhere redirect huge page impostor"
    made = {name: await Issuer().start() for name in names.split()}
    made |= {
        name: await Issuer().start(authority.server_context(mutual=False))
        for name in ("private", "untrusted")
    }
    made["main"].published += [RSA.jwk, EDWARDS.jwk, {"kty": "oct", "kid": "oct", "k": encoded(SECRET)}, {}]
    made["hanging"].answers.clear()
    made["pointing"].configuration = {"jwks_uri": f"{made['elsewhere'].url}/keys"}
    made["impostor"].configuration = {"issuer": made["main"].url}
    made["redirect"].instead = lambda: web.Response(
        status=302, headers={"location": f"{made['main'].url}/keys"}
    )
    made["huge"].instead = lambda: web.Response(body=b" " * (MAX_ANSWER_BYTES + 1))
    made["page"].instead = lambda: web.Response(text="<html>")
    own = defaultdict(
        dict,
        nested={"tenant_claim": "kubernetes.io/namespace", "jwks": f"{made['nested'].url}/keys"},
        url={"tenant_claim": "https://example.com/org/teams"},
        private={"ca": authority.file, "token_file": str(token_file)},
        pointing={"token_file": str(token_file)},
    )
    for name, issuer in made.items():
        issuer.listed = issuer.settings(**own[name])
    yield made
    for issuer in made.values():
        await issuer.close()


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, issuers):
    stack = await start(
        shared_lab,
        pools={"main": {"replicas": [await shared_lab.replica()]}},
        tenants=with_keys(red={}, blue={}),
        issuers=[issuer.listed for name, issuer in issuers.items() if name != "elsewhere"],
        frontend={"access_log": str(shared_lab.directory / "access.jsonl")},
    )
    await until_served(stack.client(), issuers["main"].token())
    return stack


@pytest.fixture
def main(issuers):
    return issuers["main"]


async def post(client, token):
    return await client.post(headers=bearer(token))


async def settled(client, token):
    """Asks again after a 503, which a slow machine may give while keys are on their way."""

    async def ask():
        answer = await post(client, token)
        return [answer] * (answer.status != 503)

    return (await eventually(ask))[0]


async def until_served(client, token):
    assert (await settled(client, token)).status == 200


async def owner_of(stack, token):
    """Gives the tenant and the key that the access log has for a request with the token."""
    answer, log = await settled(stack.client(), token), stack.lab.directory / "access.jsonl"
    assert answer.status == 200, answer.text

    def logged():
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line) for line in lines if answer.headers["x-request-id"] in line]

    (line,) = await eventually(logged)
    return line["tenant"], line["key"]


async def test_tokens_and_keys_are_served_and_no_replica_sees_them(stack, client, main):
    tokens = [
        main.token(),
        main.token(RSA),
        main.token(EDWARDS),
        main.token(kid=""),
        main.token(aud=["x", "capq"]),
    ]
    for headers in [*map(bearer, tokens), {"x-api-key": main.token()}, signed("red")]:
        assert (await client.post(headers=headers)).status == 200
    assert all(
        call.headers.keys().isdisjoint(["authorization", "x-api-key"]) for call in stack.fleet.arrivals
    )


async def test_the_claim_names_the_tenant_and_the_subject_the_key(stack, issuers, main):
    long_name = "\0\n" + "x" * 500
    tokens = {
        main.token(team=["staff", 7, "blue", "red"]): ("blue", "jwt:ann"),
        main.token(sub=long_name): ("red", "jwt:??" + "x" * (MAX_SUBJECT_LENGTH - 2)),
        issuers["nested"].token(**{"kubernetes.io": {"namespace": "blue"}}): ("blue", "jwt:ann"),
        issuers["nested"].token(
            **{"kubernetes.io/namespace": "red", "kubernetes.io": {"namespace": "blue"}}
        ): (
            "red",
            "jwt:ann",
        ),
        issuers["url"].token(**{"https://example.com/org": {"teams": ["blue"]}}): ("blue", "jwt:ann"),
    }
    assert await asyncio.gather(*(owner_of(stack, token) for token in tokens)) == list(tokens.values())


async def test_a_refusal_names_its_cause_and_quotes_nothing(stack, issuers, main):
    pem = RSA.private.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    causes = {
        main.token(exp=time.time() - LEEWAY_S - 1): "has expired",
        main.token(nbf=time.time() + 3000): "not valid yet",
        main.token(aud="MARKER"): "another audience",
        main.token(iss="MARKER"): "no known issuer",
        main.token(iss=None): "no known issuer",
        main.token(aud=None): "lacks the claim 'aud'",
        main.token(exp=None): "lacks the claim 'exp'",
        main.token(exp="MARKER"): "malformed",
        main.token(exp=10**400): "malformed",
        main.token(team="MARKER"): "no known tenant",
        main.token(team={"red": 1}): "no name in the claim 'team'",
        main.token(Key(), kid=main.key.id): "not signed by a key",
        main.token(kid=RSA.id): "not signed by a key",
        main.token(issuers["url"].key, kid=main.key.id): "not signed by a key",
        by_hand({"alg": "none", "kid": RSA.id}, main.claims()): "algorithm",
        by_hand({"alg": "HS256", "kid": RSA.id}, main.claims(), pem): "algorithm",
        by_hand({"alg": "HS256", "kid": "oct"}, main.claims(), SECRET): "algorithm",
        by_hand({"alg": "RS256", "kid": RSA.id}, main.claims(), pem): "not signed by a key",
        by_hand({"alg": "RS256", "kid": ["MARKER"]}, main.claims()): "malformed",
        by_hand({"alg": "RS256"}, ["MARKER"]): "malformed",
        "eyMARKER.MARKER.MARKER": "malformed",
    }
    for token, cause in causes.items():
        answer = await post(stack.client(), token)
        assert (answer.status, cause in answer.error) == (401, True), (cause, answer.error)
        assert "MARKER" not in answer.text and token[:20] not in answer.text
    assert not stack.fleet.arrivals


async def test_a_token_gains_nothing_from_one_that_starts_alike(stack, main):
    red, blue = main.token(team="red"), main.token(team="blue")
    assert red[:60] == blue[:60]
    assert [(await owner_of(stack, token))[0] for token in (red, blue)] == ["red", "blue"]

    signed_part = red.rpartition(".")[0]
    for signature in (blue.rpartition(".")[2], ""):
        assert (await post(stack.client(), f"{signed_part}.{signature}")).status == 401


async def test_a_token_that_was_served_expires(stack, main):
    async def served_token():
        token = main.token(exp=int(time.time()) - LEEWAY_S + 2)
        return (await post(stack.client(), token)).status == 200 and token

    async def is_refused():
        return "has expired" in (await post(stack.client(), token)).text

    token = await eventually(served_token)
    await eventually(is_refused)


async def test_a_new_key_is_fetched_and_a_withdrawn_one_takes_its_tokens_along(stack, issuers):
    issuer, client, new = issuers["rotating"], stack.client(), Key()
    await until_served(client, old_token := issuer.token())

    issuer.published = [new.jwk]
    await until_served(client, issuer.token(new))

    fetches, began_at = len(issuer.fetches), time.monotonic()
    tokens = [old_token, *(issuer.token(kid=f"unknown-{number}") for number in range(20))]
    answers = await asyncio.gather(*(settled(client, token) for token in tokens))
    assert {answer.status for answer in answers} == {401}
    assert len(issuer.fetches) - fetches <= 1 + (time.monotonic() - began_at) / PAUSE_S


async def test_the_last_keys_hold_while_the_issuer_is_away(stack, issuers):
    issuer, client = issuers["failing"], stack.client()
    await until_served(client, issuer.token())

    issuer.instead = lambda: web.Response(status=500)
    answer = await post(client, issuer.token(Key()))
    assert (answer.status, answer.json["error"]["code"]) == (503, "issuer_away")
    await stack.frontend.process.until_logged(f"{issuer.url}/keys answered 500")
    assert (await post(client, issuer.token(sub="never seen"))).status == 200


async def test_a_request_that_comes_before_the_keys_waits_and_else_gets_503(stack, issuers):
    client = stack.client()
    answers = await asyncio.gather(*(post(client, issuers[name].token()) for name in [*FAULTS, "hanging"]))
    assert {answer.status for answer in answers} == {503}
    for name, cause in FAULTS.items():
        pattern = re.compile(f"issuer {re.escape(issuers[name].url)}: .*{cause}")
        await eventually(lambda pattern=pattern: pattern.search(stack.frontend.process.log))

    early = await client.send(b"{", headers=bearer(issuers["hanging"].token()), end=False)
    issuers["hanging"].answers.set()
    await until_served(client, issuers["hanging"].token())
    early.upload(b'"messages": []}')
    assert (await early).status == 200


async def test_the_bearer_token_goes_only_to_the_issuer(stack, issuers):
    await until_served(stack.client(), issuers["private"].token())
    await until_served(stack.client(), issuers["pointing"].token(issuers["elsewhere"].key))

    assert set(issuers["private"].fetches) == {"Bearer MARKER-own-token"}
    assert set(issuers["elsewhere"].fetches) == {None}
    assert "MARKER" not in stack.frontend.process.log


async def test_tokens_follow_the_settings_and_outlast_the_broker(lab, main):
    pools = {"main": {"replicas": [await lab.replica()]}}
    stack = await start(lab, frontends=1, pools=pools, tenants={"red": {}, "blue": {}}, issuers=[main.listed])
    client, red, blue = stack.client(), main.token(), main.token(team="blue")
    for token in (red, blue):
        await until_served(client, token)

    async def until_refused(token, cause):
        async def is_refused():
            return cause in (await post(client, token)).text

        await eventually(is_refused)

    for settings, token, cause in [
        ({}, blue, "no known tenant"),
        ({"audience": "new"}, red, "another audience"),
    ]:
        lab.configure(pools=pools, tenants={"red": {}}, issuers=[main.settings(**settings)])
        await reload(stack.broker.process)
        await until_refused(token, cause)

    stack.broker.process.kill()
    await stack.broker.process.exit_code()
    assert (await client.get("/v1/models", headers=bearer(main.token(aud="new")))).status == 200
    assert (await client.get("/v1/models", headers=bearer(red))).status == 401


@pytest.mark.parametrize(
    ("urls", "is_taken"),
    [
        ({"issuer": "https://login.example.com/"}, True),
        ({"issuer": "http://localhost:8080"}, True),
        ({"issuer": "any name", "jwks": "http://[::1]/keys?v=2"}, True),
        ({"issuer": "any name"}, False),
        ({"issuer": "http://login.example.com"}, False),
        ({"issuer": "https://login.example.com", "jwks": "http://localhost.example.com/keys"}, False),
        ({"issuer": "https://login.example.com", "jwks": "https://ann:secret@example.com/keys"}, False),
        ({"issuer": "https://login.example.com", "jwks": "file:///keys"}, False),
    ],
)
def test_keys_come_by_https_or_from_loopback(urls, is_taken):
    try:
        IssuerConfig(audience="capq", tenant_claim="team", **urls)
    except ValidationError:
        assert not is_taken
    else:
        assert is_taken
