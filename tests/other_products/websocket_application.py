"""An aiohttp server whose WebSockets echo."""

import asyncio
import contextlib

from aiohttp import WSMsgType, web

from testbed.sockets import LOOPBACK, ReservedPort, close_server

GOODBYE = 4001


class WebSocketApplication:
    def __init__(self, port):
        self.port = port.number
        self.url = f"http://{port.address}"
        self.requests = []
        self.close_codes = []

    async def handle(self, request):
        socket = web.WebSocketResponse(protocols=["echo"], max_msg_size=0)
        if not socket.can_prepare(request):
            return web.Response(text="plain")
        self.requests.append(request)
        if request.path == "/forbidden":
            return web.Response(status=403, text="not for you")
        await socket.prepare(request)
        await socket.send_str("welcome")
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=GOODBYE)
            else:
                await (socket.send_str if message.type is WSMsgType.TEXT else socket.send_bytes)(message.data)
        self.close_codes.append(socket.close_code)
        return socket


@contextlib.asynccontextmanager
async def websocket_application():
    with contextlib.closing(ReservedPort()) as port:
        application = WebSocketApplication(port)
        handlers = web.Server(application.handle)
        server = await asyncio.get_running_loop().create_server(handlers, LOOPBACK, port.number)
        try:
            yield application
        finally:
            await close_server(server)
            handlers.pre_shutdown()
            await handlers.shutdown(timeout=1)
            await asyncio.sleep(0)  # for their sockets to close
