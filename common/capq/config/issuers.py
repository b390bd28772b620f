"""The settings of the issuers whose JWTs count as keys."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field

from capq.config.sections import Section
from capq.config.values import File, listed

Text = Annotated[str, Field(min_length=1, max_length=1024)]


class IssuerConfig(Section):
    """An identity provider, or a Kubernetes cluster, whose JWTs clients may send in place of a key."""

    issuer: Text
    """Its tokens' `iss`, exactly."""
    audience: Annotated[tuple[Text, ...], BeforeValidator(listed), Field(min_length=1)]
    """A token's `aud` must have one of these."""
    tenant_claim: Text
    """The claim that names the tenant. Of a list, the first tenant counts. `a/b` is `b` inside `a`."""
    jwks: Text | None = None
    """The URL of its public keys. Default: the one that the issuer's OpenID configuration names."""
    ca: File = ""
    """A PEM file with the authority of its certificate. Default: the system's authorities."""
    token_file: File = ""
    """A file with a bearer token for fetching its keys, such as a pod's service account has."""
