"""The settings of the issuers whose JWTs count as keys."""

from __future__ import annotations

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from capq.config.sections import Section
from capq.config.values import File, listed
from capq.net.addresses import is_loopback

Text = Annotated[str, Field(min_length=1, max_length=1024)]


def key_source(url: str) -> str:
    """Checks a URL that keys are fetched from. Whoever could change them on the way could be any tenant."""
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError("the URL must not hold a password; use `token_file`")
    is_safe = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))
    if not (is_safe and parts.hostname and parts.port != 0) or "\\" in parts.netloc:
        raise ValueError("keys must come from an https:// URL, or from http:// on loopback")
    return url


class IssuerConfig(Section):
    """An identity provider, or a Kubernetes cluster, whose JWTs clients may send in place of a key."""

    issuer: Text
    """Its tokens' `iss`, exactly."""
    audience: Annotated[tuple[Text, ...], BeforeValidator(listed), Field(min_length=1)]
    """A token's `aud` must have one of these."""
    tenant_claim: Text
    """The claim that names the tenant. Of a list, the first tenant counts. `a/b` is `b` inside `a`."""
    jwks: Annotated[Text, AfterValidator(key_source)] | None = None
    """The https URL of its public keys. Default: the one that the issuer's OpenID configuration names."""
    ca: File = ""
    """A PEM file with the authority of its certificate. Default: the system's authorities."""
    token_file: File = ""
    """A file with a bearer token for fetching its keys, such as a pod's service account has."""

    @model_validator(mode="after")
    def _keys_can_be_found(self) -> Self:
        try:
            key_source(self.jwks or self.issuer)
        except ValueError as error:
            raise ValueError(f"without `jwks`, keys are found through `issuer`, and {error}") from None
        return self
