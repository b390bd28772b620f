"""PEM files from an authority that a test makes up."""

import ssl

import trustme


class Authority:
    def __init__(self, directory):
        self._directory = directory
        self._ca = trustme.CA()
        self.file = str(directory / "ca.pem")
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, name, *, stem=None):
        """The `cert` and `key` of a `tls` section, good for loopback too. The same stem replaces them."""
        issued = self._ca.issue_cert(name, "127.0.0.1")
        files = {part: str(self._directory / f"{stem or name}.{part}") for part in ("cert", "key")}
        issued.cert_chain_pems[0].write_to_path(files["cert"])
        issued.private_key_pem.write_to_path(files["key"])
        return files

    def client_context(self, identity=None):
        context = ssl.create_default_context(cafile=self.file)
        if identity:
            context.load_cert_chain(identity["cert"], identity["key"])
        return context

    def server_context(self, *, mutual):
        identity = self.issue("replica.test")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.file)
        context.load_cert_chain(identity["cert"], identity["key"])
        context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
        return context
