"""The call that carries a session, against grpcio's server and against servers that are no broker."""

import asyncio
import ssl
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived, StreamEnded
from h2.settings import SettingCodes

from capq.broker.handlers import SERVER_OPTIONS
from capq.net import grpc_connection
from capq.net.brokers import BrokerAddress, resolve
from capq.net.tls import TlsFiles
from testbed.certificates import Authority
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("one_loop")]


async def echo(messages, context):
    async for message in messages:
        if message == b"end":
            return
        if message == b"refuse":
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "100% refusé")
        yield dict(context.invocation_metadata())["word"].encode() if message == b"word" else message


@asynccontextmanager
async def serving(address="127.0.0.1:0", credentials=None):
    server = grpc.aio.server(options=SERVER_OPTIONS)
    server.add_registered_method_handlers("test", {"Echo": grpc.stream_stream_rpc_method_handler(echo)})
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    await server.start()
    try:
        yield resolve(address if address.startswith("unix:") else f"{address[:-1]}{port}")[0]
    finally:
        await server.stop(None)


async def start_echo(broker, tls=()):
    connection = await grpc_connection.connect(broker, TlsFiles(*tls))
    connection.start("/test/Echo", [("word", "a b")])
    return connection


async def talk(broker, *messages, tls=()):
    """Gives what came back, and how the call ended."""
    call, heard = await start_echo(broker, tls), []
    call.on_message = heard.append
    for message in messages:
        call.send(message)
    with closing(call):
        return heard, await call.ended


async def test_messages_come_back_whole_and_in_order_past_every_window():
    messages = [
        b"",
        b"a",
        *(bytes([size % 251]) * size for size in (16379, 16380, 70_000, 9 << 20)),
        b"z",
    ] * 2
    async with serving() as broker:
        assert await talk(broker, *messages, b"word", b"end") == ([*messages, b"a b"], None)


@pytest.mark.parametrize("scheme", ["unix:", "unix://"])
async def test_a_broker_may_listen_on_a_unix_socket(scheme):
    with TemporaryDirectory() as folder:  # The path of `tmp_path` may be too long for a socket.
        async with serving(f"{scheme}{folder}/broker") as broker:
            assert await talk(broker, b"a", b"end") == ([b"a"], None)


async def test_a_refusal_has_its_status_and_its_words():
    async with serving() as broker:
        heard, failure = await talk(broker, b"a", b"refuse")

    assert (heard, failure.status, str(failure)) == ([b"a"], 7, "100% refusé")


async def test_a_certificate_must_have_the_name_that_was_given(tmp_path):
    authority = Authority(tmp_path)
    files = authority.issue("broker.test")
    pair = [Path(files[part]).read_bytes() for part in ("key", "cert")]
    async with serving(credentials=grpc.ssl_server_credentials([pair])) as broker:
        right, wrong = (BrokerAddress(f"{name}.test:1", broker.target) for name in ("broker", "other"))

        assert await talk(right, b"a", b"end", tls=[authority.file]) == ([b"a"], None)
        absolute = BrokerAddress("broker.test.:1", broker.target)
        assert await talk(absolute, b"a", b"end", tls=[authority.file]) == ([b"a"], None)
        with pytest.raises(ssl.SSLCertVerificationError):
            await talk(wrong, tls=[authority.file])


async def test_one_connection_carries_one_call_after_another_until_one_fails():
    async with serving() as broker:
        connection = await grpc_connection.connect(broker, TlsFiles())

        assert [await connection.ask("/test/Echo", each) for each in (b"a", b"", b"c")] == [b"a", b"", b"c"]
        with pytest.raises(grpc_connection.CallFailed, match="100% refusé") as raised:
            await connection.ask("/test/Echo", b"refuse")
        assert raised.value.status == grpc_connection.PERMISSION_DENIED
        with pytest.raises(grpc_connection.CallFailed, match="closed"):
            await connection.ask("/test/Echo", b"a")


async def test_a_server_that_stops_ends_the_call_with_a_failure():
    async with serving() as broker:
        call, heard = await start_echo(broker), []
        call.on_message = heard.append
        call.send(b"a")
        await eventually(lambda: heard)

    assert isinstance(await call.ended, grpc_connection.CallFailed)
    call.send(b"too late")


async def test_an_error_of_the_reader_ends_the_call_with_that_error():
    async with serving() as broker:
        call = await start_echo(broker)
        call.on_message = int
        call.send(b"no number")

        assert isinstance(await call.ended, ValueError)


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", b"\0\0\1\4\0\0\0\0\0x"])
async def test_a_server_that_speaks_something_else_gives_a_failure(answer):
    async def serve(reader, writer):
        await reader.read(1)
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        heard, failure = await talk(resolve(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")[0], b"a")

    assert (heard, type(failure), failure.status) == ([], grpc_connection.CallFailed, None)


@asynccontextmanager
async def after_a_call_that_sets_to_zero(setting):
    """Gives a connection whose server has lowered a setting, as an overloaded one may."""

    async def serve(reader, writer):
        machine = H2Connection(H2Configuration(client_side=False))
        machine.initiate_connection()
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                for event in machine.receive_data(data):
                    if isinstance(event, RequestReceived):
                        machine.increment_flow_control_window(100, event.stream_id)
                    elif isinstance(event, StreamEnded):
                        machine.update_settings({setting: 0})
                        head = [(":status", "200"), ("grpc-status", "0")]
                        machine.send_headers(event.stream_id, head, end_stream=True)
                writer.write(machine.data_to_send())

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        broker = resolve(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")[0]
        with closing(await grpc_connection.connect(broker, TlsFiles())) as connection:
            await connection.ask("/test/Echo", b"a")
            yield connection


async def test_a_request_waits_for_a_window():
    async with after_a_call_that_sets_to_zero(SettingCodes.INITIAL_WINDOW_SIZE) as connection:
        assert await connection.ask("/test/Echo", b"a") == b""


async def test_a_server_that_takes_no_more_calls_gives_a_failure():
    async with after_a_call_that_sets_to_zero(SettingCodes.MAX_CONCURRENT_STREAMS) as connection:
        with pytest.raises(grpc_connection.CallFailed, match="takes no call"):
            await connection.ask("/test/Echo", b"a")
