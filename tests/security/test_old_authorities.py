"""Servers whose authority has no key identifier, as in older EKS clusters. Python 3.13 refuses those."""

import json
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import aiohttp
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from capq.broker.kubernetes import api_client
from capq.net.tls import TlsFiles, client_context
from testbed.certificates import Authority

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def strict_as_in_python_3_13(monkeypatch):
    def strict(*arguments, create=ssl.create_default_context, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


def certificate(name, key, signer, extension):
    now = datetime.now(UTC)
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("kubernetes", name))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(1)
    )
    signed = builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM)


@pytest.fixture
async def server(tmp_path):
    """Gives the server's URL and its authority's file."""
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    (ca := tmp_path / "old.pem").write_bytes(
        certificate("kubernetes", signer, signer, x509.BasicConstraints(True, None))
    )
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (own := tmp_path / "server.pem").write_bytes(
        certificate("api", key, signer, names) + key.private_bytes(*form)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own)
    await (runner := web.AppRunner(web.Application())).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    yield f"https://127.0.0.1:{runner.addresses[0][1]}", str(ca)
    await runner.cleanup()


async def status_of(url, context):
    async with aiohttp.ClientSession() as http, http.get(url, ssl=context) as answer:
        return answer.status


async def test_a_replica_is_trusted_by_that_authority_and_by_no_other(server, tmp_path):
    url, ca = server

    assert await status_of(url, client_context(TlsFiles(ca), "http/1.1")) == 404
    for context in (
        ssl.create_default_context(cafile=ca),
        client_context(TlsFiles(Authority(tmp_path).file), "http/1.1"),
    ):
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await status_of(url, context)


async def test_the_kubernetes_api_is_trusted(server, tmp_path, monkeypatch):
    url, ca = server
    kubeconfig = {
        "current-context": "old",
        "contexts": [{"name": "old", "context": {"cluster": "old", "user": "capq"}}],
        "clusters": [{"name": "old", "cluster": {"server": url, "certificate-authority": ca}}],
        "users": [{"name": "capq", "user": {"token": "token"}}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(path))

    async with api_client() as client, await client.request("GET", url, _preload_content=False) as answer:
        assert answer.status == 404
