"""Certificates from files. Each process reads them itself, so no private key crosses the network."""

from __future__ import annotations

import ssl
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from capq.protocol.messages import ReplicaInfo


class TlsFiles(NamedTuple):
    """Paths of PEM files; empty where there is none."""

    ca: str = ""
    cert: str = ""
    key: str = ""  # if it is not in `cert`

    def versions(self) -> tuple[tuple[int, int, int], ...]:
        """Changes when a file is replaced. Raises OSError."""
        stats = (Path(path).stat() for path in self if path)
        return tuple((stat.st_mtime_ns, stat.st_ino, stat.st_size) for stat in stats)

    def pem(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The authority, the key and the certificate, in the order that gRPC takes them. Raises OSError."""
        ca, key, cert = (
            Path(p).read_bytes() if p else None for p in (self.ca, self.key or self.cert, self.cert)
        )
        return ca, key, cert

    def load_identity(self, context: ssl.SSLContext) -> None:
        """Raises OSError. With no password given, OpenSSL would ask the terminal for one."""
        context.load_cert_chain(self.cert, self.key or None, password=lambda: b"")


def replica_files(info: ReplicaInfo) -> TlsFiles:
    return TlsFiles(info.tls_ca, info.tls_cert, info.tls_key)


def broker_files(environment: Mapping[str, str]) -> TlsFiles:
    """For callers that have no configuration file."""
    return TlsFiles(*(environment.get(f"CAPQ_BROKER_{name.upper()}", "") for name in TlsFiles._fields))


def client_context(files: TlsFiles, alpn: str) -> ssl.SSLContext:
    """Read anew when a file has changed. Raises OSError."""
    return _client_context(files, files.versions(), alpn)


@lru_cache(maxsize=256)
def _client_context(files: TlsFiles, _versions: object, alpn: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=files.ca or None)
    context.set_alpn_protocols([alpn])
    if files.cert:
        files.load_identity(context)
    return context
