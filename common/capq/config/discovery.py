"""Where a pool finds its replicas."""

from __future__ import annotations

import ipaddress
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from capq.config.sections import Section
from capq.config.values import DNS_LABEL, File, HttpUrl, Seconds, Timer, listed
from capq.net.addresses import join

DNS_PORT = 53
_SOURCES = ("file", "dns", "srv", "kubernetes", "registration")


def _nameserver(text: str) -> str:
    text = text.strip()
    try:
        parts = urlsplit(f"//[{text}]" if text.count(":") > 1 and "[" not in text else f"//{text}")
        return join(str(ipaddress.ip_address(parts.hostname or "")), parts.port or DNS_PORT)
    except ValueError:
        raise ValueError(f"expected an IP address such as 10.0.0.2 or 10.0.0.2:8600, not {text!r}") from None


def _name_url(url: str) -> str:
    try:
        ipaddress.ip_address(urlsplit(url).hostname or "")
    except ValueError:
        return url
    raise ValueError(f"{url!r} has no name to look up; list an address under `replicas`")


def _service_url(url: str) -> str:
    if urlsplit(url).port:
        raise ValueError("SRV records give the ports, so leave the port out")
    return url


def _label(text: str) -> str:
    if not DNS_LABEL.fullmatch(text := text.strip()):
        raise ValueError(f"expected one name of small letters, digits and `-`, not {text[:80]!r}")
    return text


NameUrl = Annotated[HttpUrl, AfterValidator(_name_url)]
Label = Annotated[str, AfterValidator(_label)]


class KubernetesService(Section):
    """A Service, whose EndpointSlices name the pods."""

    service: Label
    """The Service whose ready pods are the replicas."""
    namespace: Label | None = None
    """Default: the broker's own in a pod, else `default`."""
    port: Label | None = None
    """The name of one of the Service's ports, or its number on the pods. Default: the only one."""
    scheme: Literal["http", "https"] = "http"
    """With `https`, certificates must be for `SERVICE.NAMESPACE.svc`."""


class DiscoveryConfig(Section):
    """One source of replicas, besides those that the pool lists."""

    file: File | None = None
    """A file of URLs, one on a line, or a YAML or JSON list like `replicas`."""
    dns: NameUrl | None = None
    """A URL whose host has an A or AAAA record for each replica."""
    srv: Annotated[NameUrl, AfterValidator(_service_url)] | None = None
    """A name, or a URL without a port, that has an SRV record for each replica."""
    nameservers: Annotated[
        tuple[Annotated[str, AfterValidator(_nameserver)], ...], BeforeValidator(listed), Field(max_length=8)
    ] = ()
    """For `dns` and `srv`, as `IP` or `IP:PORT`. Default: those of `/etc/resolv.conf`."""
    kubernetes: KubernetesService | None = None
    registration: bool = False
    """Replicas put themselves in the pool, with `capq replica register` or `RegisterReplica`."""
    prefill: str | None = None
    """A second name for `dns` or `srv`, or a second Service. Its replicas prefill, and the others decode."""
    interval: Timer = 2
    """The time between reads of the file or of DNS, and before a source that failed is asked again."""
    grace: Seconds = 30
    """How long old replicas outlast an empty answer, and requests wait for a new broker's first answer."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(bool(getattr(self, source)) for source in _SOURCES) != 1:
            raise ValueError("set exactly one of " + ", ".join(f"`{source}`" for source in _SOURCES))
        if self.nameservers and not (self.dns or self.srv):
            raise ValueError("`nameservers` needs `dns` or `srv`")
        if self.prefill and (self.file or self.registration):
            raise ValueError(
                "`prefill` needs `dns`, `srv` or `kubernetes`; other replicas each have a `role`"
            )
        try:
            self.by_role()
        except ValidationError as error:
            raise ValueError(f"`prefill`: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
        return self

    def by_role(self) -> dict[str, DiscoveryConfig]:
        """Gives each source, under the role of its replicas. That is empty where they have their own."""
        if not self.prefill:
            return {"": self}
        fields = self.model_dump(exclude={"prefill"})
        if self.kubernetes:
            fields["kubernetes"]["service"] = self.prefill
        else:
            fields["dns" if self.dns else "srv"] = self.prefill
        return {"decode": self, "prefill": DiscoveryConfig.model_validate(fields)}
