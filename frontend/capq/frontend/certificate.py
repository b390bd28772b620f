"""The frontend's own certificate. New connections get a renewed one within moments, with no signal."""

from __future__ import annotations

import logging
import ssl

from capq.protocol.tls import TlsFiles

log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, files: TlsFiles) -> None:
        """Raises OSError."""
        self._files = files
        self._versions: object = files.versions()
        self._current = self._load()
        self.context = self._load()
        self.context.sni_callback = self._use_current

    def refresh(self) -> None:
        """A pair that is half written, or does not match, leaves the old one in use."""
        try:
            versions: object = self._files.versions()
        except OSError:
            return
        if versions == self._versions:
            return
        self._versions = versions
        try:
            self._current = self._load()
        except OSError as error:
            log.warning(
                "Keeping the old certificate, since %s cannot be used yet: %s", self._files.cert, error
            )
        else:
            log.info("Loaded the new certificate in %s", self._files.cert)

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        self._files.load_identity(context)
        if self._files.ca:
            context.load_verify_locations(self._files.ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _: object) -> None:
        connection.context = self._current
