"""Reads a JWT and a set of public keys, and checks the one against the other. It keeps no state.

PyJWT is imported where it is used, so that a worker without issuers does not pay for it.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from capq.protocol.messages import Issuer

if TYPE_CHECKING:
    from jwt import PyJWK

LEEWAY_S = 30  # For clocks that differ.
MAX_KEYS = 100
MIN_RSA_BITS = 2048
MAX_SUBJECT_LENGTH = 120

# Anyone can sign with a shared secret that is published.
_ASYMMETRIC = frozenset(
    [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]
)


class BadToken(Exception):
    """A token is no good. The message gives the cause, and quotes nothing of the token."""


class BadSignature(BadToken):
    """None of the keys has signed it."""


@dataclass(frozen=True)
class PublicKey:
    id: str
    entry: dict[str, Any]  # As it was published.
    jwk: PyJWK = field(compare=False)


class Claims(NamedTuple):
    """What is kept of a token that has been verified."""

    tenants: tuple[str, ...]  # The names in its claim, which may be no tenant's.
    key_id: str
    good_until: float


class _Header(msgspec.Struct):
    alg: str
    kid: str = ""


class _Payload(msgspec.Struct):
    iss: str = ""


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


def is_jwt(key: bytes) -> bool:
    return key.startswith(b"ey") and key.count(b".") == 2


def claimed_signer(token: bytes) -> tuple[str, str]:
    """Gives the issuer and the key's id that a token names, with nothing checked. Raises BadToken."""
    try:
        first, second = (base64.urlsafe_b64decode(part + b"==") for part in token.split(b".")[:2])
        header, payload = msgspec.json.decode(first, type=_Header), msgspec.json.decode(second, type=_Payload)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        raise BadToken("is malformed") from None
    if header.alg not in _ASYMMETRIC:
        raise BadToken("is not signed with an algorithm for public keys")
    return payload.iss, header.kid


def read_keys(jwks: bytes) -> list[PublicKey]:
    """Gives the keys of a JWKS that are fit to check signatures. Raises msgspec.MsgspecError."""
    import jwt

    found = []
    for entry in msgspec.json.decode(jwks, type=_KeySet).keys[:MAX_KEYS]:
        if entry.get("use", "sig") != "sig" or "d" in entry:  # That is the private part.
            continue
        try:
            key = jwt.PyJWK(entry)
        except (jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
            continue  # One key of a strange kind must not cost the others.
        is_weak = entry["kty"] == "RSA" and getattr(key.key, "key_size", 0) < MIN_RSA_BITS
        if key.algorithm_name in _ASYMMETRIC and not is_weak:
            found.append(PublicKey(str(key.key_id or ""), entry, key))
    return found


def verify(token: bytes, issuer: Issuer, keys: Sequence[PublicKey]) -> Claims:
    """Checks a token's signature and claims. The key says which algorithm counts. Raises BadToken."""
    import jwt

    for key in keys:
        try:
            payload = jwt.decode(
                token,
                key.jwk,
                [key.jwk.algorithm_name],
                {"require": ["iss", "aud", "exp"]},
                audience=issuer.audience,
                issuer=issuer.issuer,
                leeway=LEEWAY_S,
            )
            good_until = float(payload["exp"]) + LEEWAY_S
        except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
            continue
        except jwt.ExpiredSignatureError:
            raise BadToken("has expired") from None
        except jwt.ImmatureSignatureError:
            raise BadToken("is not valid yet") from None
        except jwt.InvalidAudienceError:
            raise BadToken("is for another audience") from None
        except jwt.MissingRequiredClaimError as error:
            raise BadToken(f"lacks the claim {error.claim!r}") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
            raise BadToken("is malformed") from None
        return Claims(_names(payload, issuer.tenant_claim), _key_id(payload.get("sub", "")), good_until)
    raise BadSignature("is not signed by a key of its issuer")


def _names(payload: dict[str, Any], claim: str) -> tuple[str, ...]:
    value = _find(payload, claim)
    if not (names := tuple(n for n in (value if isinstance(value, list) else [value]) if isinstance(n, str))):
        raise BadToken(f"has no name in the claim {claim!r}")
    return names


def _find(document: object, path: str) -> object:
    """Finds a claim by its path. A name may have slashes itself, so the longest that is there wins."""
    if not isinstance(document, dict):
        return None
    if path in document:
        return document[path]
    cuts = (at for at in reversed(range(len(path))) if path[at] == "/" and path[:at] in document)
    return next((_find(document[path[:at]], path[at + 1 :]) for at in cuts), None)


def _key_id(subject: str) -> str:
    return "jwt:" + "".join(each if each.isprintable() else "?" for each in subject[:MAX_SUBJECT_LENGTH])
