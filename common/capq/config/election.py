"""Where brokers hold their election."""

from __future__ import annotations

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from capq.config.sections import Section, Tls
from capq.config.values import DNS_LABEL
from capq.net.addresses import host_and_port

ETCD_PORT = 2379

_FORMS = "etcd://HOST:PORT/NAME or kubernetes://NAMESPACE/NAME"
_ETCD_NAME = re.compile(r"[A-Za-z0-9_.-][A-Za-z0-9_./-]{0,199}")


class ElectionTarget(NamedTuple):
    """The parts of the URL in `broker.elect`."""

    kind: Literal["etcd", "kubernetes"]
    places: tuple[str, ...]  # etcd's endpoints, or one namespace
    name: str

    def __str__(self) -> str:
        return f"{self.kind}://{','.join(self.places)}/{self.name}"


def election_target(text: str) -> ElectionTarget:
    """Parses the URL of `broker.elect`. Raises ValueError with the likely fix."""
    if "@" in text:
        raise ValueError("must not hold a password; use `broker.etcd.user` and `broker.etcd.password`")
    kind, _, rest = text.strip().partition("://")
    *others, last = re.split(r"/?,\s*etcd://", rest.rstrip("/"))  # Each endpoint may be a whole URL.
    place, _, name = last.partition("/")
    others = [each.removesuffix(f"/{name}") for each in others]
    if name and any("/" in each for each in others):
        raise ValueError("all endpoints share one name, as in etcd://etcd-1,etcd-2/NAME")
    place = place and ",".join([*others, place])
    if kind not in ("etcd", "kubernetes") or not place or not name:
        raise ValueError(f"expected {_FORMS}, not {text[:200]!r}")
    if kind == "kubernetes":
        if not (DNS_LABEL.fullmatch(place) and DNS_LABEL.fullmatch(name)):
            raise ValueError("the namespace and the name take up to 63 lower-case letters, digits and `-`")
        return ElectionTarget("kubernetes", (place,), name)
    if not _ETCD_NAME.fullmatch(name):
        raise ValueError(f"the name takes up to 200 letters, digits and `_.-/`, as in {_FORMS}")
    endpoints = tuple(host_and_port(each, ETCD_PORT, "etcd-1") for each in place.split(","))
    return ElectionTarget("etcd", endpoints, name)


ElectionUrl = Annotated[str, AfterValidator(lambda text: str(election_target(text)))]


class EtcdAccess(Section):
    """The credentials for an election in etcd. etcd is called over TLS if `tls` names any file."""

    user: str | None = None
    """The user to log in as, if etcd has authentication on."""
    password: str | None = Field(default=None, repr=False)
    """That user's password."""
    tls: Tls = Tls()

    @model_validator(mode="after")
    def _login_is_whole(self) -> Self:
        if bool(self.user) != bool(self.password):
            raise ValueError("`user` and `password` go together")
        return self
