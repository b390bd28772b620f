"""Certificates from files. Each process reads them itself, so no private key crosses the network."""

from __future__ import annotations

import logging
import ssl
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from capq.protocol.messages import ReplicaInfo

log = logging.getLogger(__name__)

_Loaded = TypeVar("_Loaded")


class TlsFiles(NamedTuple):
    """Paths of PEM files; empty where there is none."""

    ca: str = ""
    cert: str = ""
    key: str = ""  # if it is not in `cert`

    def versions(self) -> tuple[tuple[int, int, int], ...]:
        """Gives a value that changes when a file is replaced. Raises OSError."""
        stats = (Path(path).stat() for path in self if path)
        return tuple((stat.st_mtime_ns, stat.st_ino, stat.st_size) for stat in stats)

    def pem(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Reads the authority, the key and the certificate, in gRPC's order. Raises OSError."""
        ca, key, cert = (
            Path(p).read_bytes() if p else None for p in (self.ca, self.key or self.cert, self.cert)
        )
        return ca, key, cert

    def load_identity(self, context: ssl.SSLContext) -> None:
        """Loads the certificate and its key. Raises OSError, and never asks the terminal for a password."""
        context.load_cert_chain(self.cert, self.key or None, password=lambda: b"")


class Reloading(Generic[_Loaded]):
    """Rebuilds an object when its TLS files change, so that a renewed certificate needs no restart."""

    def __init__(self, files: TlsFiles, load: Callable[[], _Loaded]) -> None:
        """Loads the files for the first time. Raises OSError."""
        self._files, self._load = files, load
        self._versions = files.versions()
        self.current = load()

    def refresh(self) -> bool:
        """Reloads the files if they have changed and are usable, and says whether it did."""
        try:
            versions = self._files.versions()
        except OSError:
            return False
        if versions == self._versions:
            return False
        self._versions, name = versions, self._files.cert or self._files.ca
        try:
            self.current = self._load()
        except OSError as error:
            log.warning("Keeping the old certificate, since %s cannot be used yet: %s", name, error)
            return False
        log.info("Loaded the new certificate in %s", name)
        return True


def replica_files(info: ReplicaInfo) -> TlsFiles:
    return TlsFiles(info.tls_ca, info.tls_cert, info.tls_key)


def broker_files(environment: Mapping[str, str]) -> TlsFiles:
    """Finds the files for calls to the broker, for callers that have no configuration file."""
    return TlsFiles(*(environment.get(f"CAPQ_BROKER_{name.upper()}", "") for name in TlsFiles._fields))


def client_context(files: TlsFiles, alpn: str) -> ssl.SSLContext:
    """Gives the context for connections to a server. Raises OSError."""
    context = _reloading_client_context(files, alpn)
    context.refresh()
    return context.current


@lru_cache(maxsize=256)
def _reloading_client_context(files: TlsFiles, alpn: str) -> Reloading[ssl.SSLContext]:
    def load() -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=files.ca or None)
        # Python 3.13 made this a default. It refuses many private authorities, such as older clusters' own.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols([alpn])
        if files.cert:
            files.load_identity(context)
        return context

    return Reloading(files, load)
