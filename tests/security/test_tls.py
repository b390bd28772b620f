"""One stack with TLS on every link: clients, replicas and the broker."""

import asyncio
import dataclasses
import ssl
from pathlib import Path

import httpx2
import pytest

from capq.frontend.downstream.certificate import Certificate
from capq.net.tls import TlsFiles
from testbed.certificates import Authority
from testbed.prompts import CHAT, chat
from testbed.waiting import PATIENCE_S, eventually
from tests.security.rpcs import INSPECTING, everywhere, refusals

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Site:
    lab: object
    broker: object
    frontend: object


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A certificate from another authority."""
    return Authority(tmp_path_factory.mktemp("stranger")).issue("stranger.test")


@pytest.fixture(scope="module")
async def site(shared_lab, authority):
    lab, trust = shared_lab, {"ca": authority.file}
    ours = trust | authority.issue("capq.test")

    async def pool(model, tls, *, mutual):
        replica = await lab.replica(models=[model], tls=authority.server_context(mutual=mutual))
        return {"replicas": [replica], "tls": tls, "route_prefix": f"/{model}"}

    lab.configure(
        pools={
            "tls": await pool("tls", trust, mutual=False),
            "mtls": await pool("mtls", ours, mutual=True),
            "no-certificate": await pool("no-certificate", trust, mutual=True),
            "no-trust": await pool("no-trust", {}, mutual=False),
        },
        broker={
            "tls": trust | authority.issue("old.test", stem="broker"),
            "read_only_names": ["reader.test"],
        },
        frontend={"tls": authority.issue("old.test", stem="frontend"), "broker_tls": ours},
    )
    port = lab.port()
    file = ("--config", lab.config_file)
    site = Site(lab, *await asyncio.gather(lab.broker(*file, port=port), lab.frontend(port.address, *file)))
    yield site
    assert "Traceback" not in site.broker.process.log + site.frontend.process.log


async def post(site, context, pool, *, http2=False, **fields):
    async with httpx2.AsyncClient(verify=context, http2=http2, trust_env=False, timeout=PATIENCE_S) as http:
        return await http.post(f"{site.frontend.url}/{pool}{CHAT}", json=chat(**fields))


async def name_shown(address, context):
    host, _, port = address.removeprefix("https://").rpartition(":")
    context.set_alpn_protocols(["h2"])
    _, writer = await asyncio.open_connection(host, port, ssl=context)
    names = writer.get_extra_info("peercert")["subjectAltName"]
    writer.transport.abort()
    return names[0][1]


@pytest.mark.parametrize("pool", ["tls", "mtls"])
@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
async def test_a_request_is_encrypted_on_every_link(site, authority, version, pool):
    answer = await post(site, authority.client_context(), pool, http2=version == "HTTP/2")

    assert (answer.status_code, answer.http_version) == (200, version)


@pytest.mark.parametrize("pool", ["no-certificate", "no-trust"])
async def test_a_replica_is_down_unless_both_sides_accept_the_other(site, authority, pool):
    assert (await post(site, authority.client_context(), pool)).status_code == 503


async def test_plain_http_gets_no_answer(site):
    answer = await site.lab.client(site.frontend.url.replace("https", "http")).send(
        b"", path="/-/live", method="GET"
    )

    assert (await answer.until_over()).status is None


async def test_the_frontend_takes_up_a_replaced_certificate(site, authority):
    assert await name_shown(site.frontend.url, authority.client_context()) == "old.test"

    authority.issue("new.test", stem="frontend")

    await eventually(lambda: name_shown(site.frontend.url, authority.client_context()), equals="new.test")
    assert (await post(site, authority.client_context(), "tls", http2=True)).http_version == "HTTP/2"


async def test_the_broker_takes_up_a_replaced_certificate_once_its_key_matches(site, authority, stranger):
    context = authority.client_context(authority.issue("operator.test"))
    Path(authority.file).with_name("broker.cert").write_bytes(Path(stranger["cert"]).read_bytes())
    assert await name_shown(site.broker.address, context) == "old.test"

    authority.issue("new.test", stem="broker")

    assert await name_shown(site.broker.address, context) == "new.test"


async def test_the_broker_gives_each_certificate_its_role(site, authority, stranger):
    async def refused(**identity):
        return await refusals(site.broker.address, ca=authority.file, **identity)

    assert await refused(**authority.issue("operator.test")) == {}
    assert await refused(**authority.issue("reader.test")) == everywhere("PERMISSION_DENIED", but=INSPECTING)
    assert await refused(**stranger) == everywhere("UNAVAILABLE")
    assert await refused() == everywhere("UNAVAILABLE")
    assert await refusals(site.broker.address) == everywhere("UNAVAILABLE")


async def test_the_commands_take_their_files_from_the_environment(site, authority):
    files = {"ca": authority.file, **authority.issue("reader.test")}
    env = {f"CAPQ_BROKER_{name.upper()}": path for name, path in files.items()}

    status = site.lab.spawn("status", "--broker", site.broker.address, env=env)

    assert await status.exit_code() == 0
    assert "mtls" in status.output


def handshake(client_context, certificate):
    """In memory. Returns the name that the server shows."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(back, there, server_hostname="127.0.0.1")
    server = certificate.context.wrap_bio(there, back, server_side=True)
    for side in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()
    server.do_handshake()
    return client.getpeercert()["subjectAltName"][0][1]


def test_a_frontend_keeps_its_certificate_while_the_new_pair_is_broken(authority):
    files = authority.issue("old.test", stem="broken")
    certificate = Certificate(TlsFiles(**files))

    for breaking in (lambda path: path.write_text("half"), Path.unlink):
        breaking(Path(files["key"]))
        certificate.refresh()
        assert handshake(authority.client_context(), certificate) == "old.test"

    authority.issue("new.test", stem="broken")
    certificate.refresh()
    assert handshake(authority.client_context(), certificate) == "new.test"


def test_a_frontend_with_an_authority_wants_its_clients_certificates(authority, stranger):
    certificate = Certificate(TlsFiles(authority.file, **authority.issue("site.test")))

    assert handshake(authority.client_context(authority.issue("client.test")), certificate) == "site.test"
    for identity in (None, stranger):
        with pytest.raises(ssl.SSLError, match=r"(?i)certificate"):
            handshake(authority.client_context(identity), certificate)
