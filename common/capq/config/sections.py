"""The base class of all sections, and the TLS sections. Fields' docstrings become docs/configuration.md."""

from __future__ import annotations

from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from capq.config.values import File
from capq.net.tls import TlsFiles

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class Tls(Section):
    """Paths of PEM files. Each process that needs one reads it on its own host."""

    ca: File = ""
    """The authority that the other side's certificate must come from."""
    cert: File = ""
    """Our own certificate, with its chain."""
    key: File = ""
    """Its private key, if that is not in `cert`."""

    @property
    def files(self) -> TlsFiles:
        return TlsFiles(self.ca, self.cert, self.key)

    @model_validator(mode="after")
    def _key_has_cert(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("`key` needs `cert`")
        return self


class ServerTls(Tls):
    ca: File = ""
    """Require client certificates from this authority."""

    @model_validator(mode="after")
    def _ca_has_cert(self) -> Self:
        if self.ca and not self.cert:
            raise ValueError("`ca` needs `cert`, since a server has to show a certificate of its own")
        return self
