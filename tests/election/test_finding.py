"""Callers find the leader among several addresses, and among the addresses of one name."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import click
import grpc
import pytest
from anyio import to_thread
from click.testing import CliRunner
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from capq.broker.election.state import ElectionState
from capq.broker.errors import standing_by
from capq.cli import main, remote
from capq.net import leader
from capq.net.brokers import SERVICE
from capq.net.tls import TlsFiles
from capq.session import grpc_transport
from capq.session.connector import BrokerUnavailable
from capq.session.grpc_transport import GrpcTransport
from capq.v1.broker_pb2 import GetStatusResponse
from testbed.certificates import Authority
from testbed.waiting import PATIENCE_S

pytestmark = pytest.mark.anyio


class Double:
    """Answers as a broker in that role does."""

    def __init__(self, address, *, leads, credentials=None):
        self.registrations = 0
        self._leads = leads
        methods = {"GetStatus": self._status, "RegisterReplica": self._register}
        handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
        self.server = grpc.server(
            ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(SERVICE, handlers)]
        )
        checks, states = health.HealthServicer(), health_pb2.HealthCheckResponse
        checks.set(SERVICE, states.SERVING if leads else states.NOT_SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self.server)
        if credentials:
            self.server.add_secure_port(address, credentials)
        else:
            self.server.add_insecure_port(address)
        self.address = address
        self.server.start()

    def _status(self, *_):
        return GetStatusResponse(standby=not self._leads).SerializeToString()

    def _register(self, _, context):
        self.registrations += 1
        error = standing_by(ElectionState())
        return b"" if self._leads else context.abort(error.code, str(error))


async def find_leader(addresses, *tls):
    """Searches as a session does, and leaves no check for rivals running."""
    transport = GrpcTransport(addresses, None, *tls)
    found = await transport.leader()
    if check := transport._rivals_check:
        check.cancel()
        await asyncio.wait([check])
    return found


@pytest.fixture
def double(lab, monkeypatch):
    monkeypatch.setattr(
        grpc_transport, "SEARCH_S", 10 * PATIENCE_S
    )  # so that a test would hang, if it waited
    monkeypatch.setattr(remote, "CALL_S", 10 * PATIENCE_S)
    monkeypatch.setattr(remote, "STRAGGLERS_S", PATIENCE_S)
    started = []

    def start(address=None, **options):
        started.append(Double(address or lab.port().address, **options))
        return started[-1]

    yield start
    for each in started:
        each.server.stop(0).wait()


async def test_no_dead_silent_or_standby_address_holds_up_the_search(lab, double):
    standby, leading = double(leads=False), double(leads=True)
    silent = await lab.relay(standby.address)
    silent.go_silent()
    addresses = [lab.port().address, silent.address, standby.address, leading.address]

    assert (await find_leader(addresses)).name == leading.address
    assert not (await to_thread.run_sync(remote.Remote(",".join(addresses)).status)).standby


async def test_each_address_of_a_name_is_tried_under_that_name(lab, double, monkeypatch, tmp_path):
    port, authority = lab.port().number, Authority(tmp_path)
    _, key, cert = TlsFiles(**authority.issue("brokers.test")).pem()  # good for 127.0.0.1, but not for .2
    for host, leads in (("127.0.0.1", False), ("127.0.0.2", True)):
        double(f"{host}:{port}", leads=leads, credentials=grpc.ssl_server_credentials([(key, cert)]))
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (f"127.0.0.{n}", port)) for n in (1, 2)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.setenv("CAPQ_BROKER_CA", authority.file)

    endpoint = await find_leader([f"brokers.test:{port}"], TlsFiles(authority.file))

    assert endpoint.target == f"ipv4:127.0.0.2:{port}"
    assert not (await to_thread.run_sync(remote.Remote(f"brokers.test:{port}").status)).standby


async def test_with_every_broker_dead_the_search_ends_at_once(lab, double):
    addresses = sorted(lab.port().address for _ in range(2))

    with pytest.raises(BrokerUnavailable) as raised:
        await find_leader(addresses)

    assert str(raised.value) == "; ".join(f"cannot connect to {address}" for address in addresses)


async def test_a_failure_of_tls_names_its_cause(double, tmp_path, monkeypatch):
    address, authority = double(leads=True).address, Authority(tmp_path)
    monkeypatch.chdir(tmp_path)

    with pytest.raises(
        BrokerUnavailable, match=r"cannot connect to \S+ with TLS \(that port seems to have none"
    ):
        await find_leader([address], TlsFiles(authority.file))
    with pytest.raises(BrokerUnavailable, match=r"cannot read missing\.pem: No such file"):
        await find_leader([address], TlsFiles("./missing.pem"))


async def test_a_caller_that_lacks_a_tls_file_is_told_which(double, tmp_path):
    authority = Authority(tmp_path)
    _, key, cert = TlsFiles(**authority.issue("127.0.0.1")).pem()
    trusted, _, _ = TlsFiles(authority.file).pem()
    credentials = grpc.ssl_server_credentials([(key, cert)], trusted, require_client_auth=True)
    address = double(leads=True, credentials=credentials).address

    with pytest.raises(BrokerUnavailable, match="if it has TLS, set CAPQ_BROKER_CA"):
        await find_leader([address])
    with pytest.raises(BrokerUnavailable, match="set CAPQ_BROKER_CERT"):
        await find_leader([address], TlsFiles(authority.file))


@pytest.mark.parametrize("has_tls", [False, True])
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_search_leaves_no_connection_to_a_silent_peer(tmp_path, has_tls, is_cancelled):
    tls = TlsFiles(Authority(tmp_path).file if has_tls else "")
    heard, closed = asyncio.Event(), asyncio.Event()

    async def listen_only(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while await reader.read(1 << 16):
                heard.set()
        closed.set()

    async with await asyncio.start_server(listen_only, "127.0.0.1", 0) as server, asyncio.timeout(PATIENCE_S):
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        search = asyncio.create_task(leader.poll_brokers([address], tls, PATIENCE_S if is_cancelled else 1.0))
        await heard.wait()
        if is_cancelled:
            search.cancel()
        else:
            assert (await search).why_no_leader() == f"{address} does not answer"
        await closed.wait()


async def test_a_registration_goes_to_every_broker_and_needs_the_leader(lab, double, monkeypatch):
    standby, leading = double(leads=False), double(leads=True)

    await to_thread.run_sync(
        remote.Remote(f"{leading.address},{standby.address}").call_all, "RegisterReplica"
    )
    assert (leading.registrations, standby.registrations) == (1, 1)

    leaderless = remote.Remote(f"{lab.port().address},{standby.address}")
    assert (await to_thread.run_sync(leaderless.status)).standby
    with pytest.raises(click.ClickException, match="only standbys answer"):
        await to_thread.run_sync(leaderless.call_all, "RegisterReplica")

    monkeypatch.setenv("CAPQ_TOKEN", "sécret")
    with pytest.raises(click.ClickException, match="CAPQ_TOKEN may hold only printable ASCII"):
        await to_thread.run_sync(leaderless.status)


async def test_two_leaders_are_told_of_but_not_two_addresses_of_one(lab, monkeypatch, caplog):
    monkeypatch.setattr(leader, "RIVALS_S", PATIENCE_S)
    replica = await lab.replica()
    one, other = await asyncio.gather(lab.broker(replica.url), lab.broker(replica.url))
    alias = await lab.relay(one.address)

    for second, are_rivals in ((alias, False), (other, True)):
        addresses = [one.address, second.address]
        arguments = ["status", "--broker", ",".join(addresses)]
        done = await to_thread.run_sync(CliRunner().invoke, main, arguments)
        transport = GrpcTransport(addresses, None)
        await transport.leader()
        await transport._rivals_check

        warning = f"2 brokers lead at once, {' and '.join(sorted(addresses))}"
        assert (done.exit_code, warning in done.output, warning in caplog.text) == (are_rivals,) * 3
