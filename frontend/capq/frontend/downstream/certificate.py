"""The frontend's own certificate. New connections get a renewed one within moments, with no signal."""

from __future__ import annotations

import ssl

from capq.net.tls import Reloading, TlsFiles


class Certificate:
    def __init__(self, files: TlsFiles) -> None:
        """Loads the certificate and its key. Raises OSError."""
        self._files = files
        self._latest = Reloading(files, self._load)
        self.refresh = self._latest.refresh
        self.context = self._load()
        self.context.sni_callback = self._use_current

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        self._files.load_identity(context)
        if self._files.ca:
            context.load_verify_locations(self._files.ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _: object) -> None:
        connection.context = self._latest.current
