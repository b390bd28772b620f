"""Looking up replicas at a real DNS server."""

import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress

import dns.message
import dns.name
import dns.query
import dns.resolver
import dns.rrset
import pytest

from capq.broker.discovery import dns_records
from capq.broker.discovery.source import DiscoveryError
from capq.config.discovery import DiscoveryConfig
from tests.discovery.dnsmasq import Dnsmasq

pytestmark = pytest.mark.anyio

SERVICES = [
    ("_llm._tcp.test", "one.test", 8001, 1),
    ("_llm._tcp.test", "one.test", 8002, 1),
    ("_llm._tcp.test", "six.test", 8003, 1),
    ("_llm._tcp.test", "gone.test", 8004, 1),
    ("_llm._tcp.test", "spare.test", 8005, 2),
    ("_none._tcp.test",),
]


@pytest.fixture(scope="module")
async def server(anyio_backend, tmp_path_factory):
    async with Dnsmasq(tmp_path_factory.mktemp("dns"), SERVICES) as server:
        yield server


def look_up(server, **source):
    return dns_records.look_up(DiscoveryConfig(nameservers=server.address, **source))


async def test_each_address_is_a_replica_as_the_records_change(server):
    for addresses in (["127.0.1.1"], ["127.0.1.1", "127.0.1.2"], ["127.0.1.3"], []):
        await server.set("gpu.test", *addresses)

        assert set(look_up(server, dns="gpu.test:8000/v1")) == {f"http://{ip}:8000" for ip in addresses}


async def test_a_server_with_both_families_counts_once(server):
    await server.set("dual.test", "127.0.1.1", "fd00::1")
    await server.set("six.test", "fd00::6")

    assert list(look_up(server, dns="http://dual.test")) == ["http://127.0.1.1"]
    assert list(look_up(server, dns="http://six.test:8000")) == ["http://[fd00::6]:8000"]


async def test_an_answer_too_long_for_udp_comes_whole(server):
    await server.set("many.test", *(f"127.1.{number // 250}.{number % 250 + 1}" for number in range(1000)))

    assert len(look_up(server, dns="many.test:8000")) == 1000


async def test_srv_records_of_the_first_priority_give_hosts_and_ports(server):
    for name, address in {"one.test": "127.0.1.1", "six.test": "fd00::6", "spare.test": "127.0.1.5"}.items():
        await server.set(name, address)

    found = look_up(server, srv="https://_llm._tcp.test")

    assert {url: replica.tls_name for url, replica in found.items()} == {
        "https://127.0.1.1:8001": "one.test",
        "https://127.0.1.1:8002": "one.test",
        "https://[fd00::6]:8003": "six.test",
    }
    assert look_up(server, srv="_none._tcp.test") == {}


async def test_a_short_name_is_tried_in_the_search_domains(server, monkeypatch):
    def read_resolv_conf(resolver, _file):
        resolver.nameservers, resolver.port = ["127.0.0.1"], int(server.address.rpartition(":")[2])
        resolver.search = [dns.name.from_text("other.test"), dns.name.from_text("models.test")]

    monkeypatch.setattr(dns.resolver.Resolver, "read_resolv_conf", read_resolv_conf)
    await server.set("vllm.models.test", "127.0.1.7")

    assert list(dns_records.look_up(DiscoveryConfig(dns="vllm:8000"))) == ["http://127.0.1.7:8000"]


async def test_a_refusal_is_a_failure_and_not_an_empty_answer(server):
    with pytest.raises(DiscoveryError, match=r"refused to answer, for gpu\.invalid"):
        look_up(server, dns="gpu.invalid:8000")


def test_silence_is_a_failure(monkeypatch):
    monkeypatch.setattr(dns_records, "QUERY_S", 0.05)
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        settings = DiscoveryConfig(dns="gpu.test:8000", nameservers=f"127.0.0.1:{silent.getsockname()[1]}")

        with pytest.raises(DiscoveryError, match=r"no nameserver answered for gpu\.test"):
            dns_records.look_up(settings)


ADDRESSES = [f"127.0.1.{number}" for number in range(1, 41)]


def answer_with(query, addresses):
    answer = dns.message.make_response(query)
    answer.answer.append(dns.rrset.from_text_list(query.question[0].name, 0, "IN", "A", addresses))
    return answer


class WholeOverTcp(socketserver.BaseRequestHandler):
    def handle(self):
        dns.query.send_tcp(self.request, answer_with(dns.query.receive_tcp(self.request)[0], ADDRESSES))


class TrimmedOverUdp(socketserver.BaseRequestHandler):
    """Answers as Consul does: with some of the records, and without the bit that says so."""

    def handle(self):
        data, own_socket = self.request
        answer = answer_with(dns.message.from_wire(data), ADDRESSES[:3])
        own_socket.sendto(answer.to_wire(), self.client_address)


@contextmanager
def trimming_server(tcp):
    """Yields its address. Its TCP port `answers`, `refuses` or `hangs`."""
    with ExitStack() as stack:
        while True:
            stream = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), WholeOverTcp, False))
            stream.server_bind()
            with suppress(OSError):  # Another process may have the UDP port of that number.
                datagrams = stack.enter_context(socketserver.UDPServer(stream.server_address, TrimmedOverUdp))
                break
        if tcp != "refuses":
            stream.server_activate()
        for each in (datagrams, stream) if tcp == "answers" else (datagrams,):
            threading.Thread(target=each.serve_forever, args=[0.01]).start()
            stack.callback(each.shutdown)
        yield f"127.0.0.1:{stream.server_address[1]}"


@pytest.mark.parametrize(("tcp", "count"), [("answers", 40), ("refuses", 3), ("hangs", 3)])
def test_the_whole_set_comes_over_tcp_and_udp_serves_where_that_is_closed(tcp, count):
    with trimming_server(tcp) as address:
        assert len(dns_records.look_up(DiscoveryConfig(dns="gpu.test:8000", nameservers=address))) == count
