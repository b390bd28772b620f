"""Ports that no parallel test can take, and ways to end connections and servers."""

import asyncio
import select
import socket
import struct

LOOPBACK = "127.0.0.1"


class ReservedPort:
    """A port that refuses connections until a server listens on it, and stays ours when that server stops.

    The socket is bound but never listens. Linux then skips the port when it picks a free one, yet lets a
    server with SO_REUSEADDR bind it by number. Give `number` to share a port that another process holds.
    """

    def __init__(self, number=0):
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((LOOPBACK, number))
        self.number = self._socket.getsockname()[1]
        self.address = f"{LOOPBACK}:{self.number}"

    def close(self):
        self._socket.close()


async def close_server(server):
    """Closes a server once its accepted connections are set up, since asyncio would leak the others."""
    for listener in server.sockets:
        asyncio.get_running_loop().remove_reader(listener.fileno())
    for _ in range(3):
        await asyncio.sleep(0)
    server.close()


def reset(transport):
    """Ends a connection with RST rather than FIN."""
    if not transport.is_closing():
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    transport.abort()


def count_connected(transports):
    """Counts the transports whose peer has not hung up. It asks the kernel, which knows before the loop."""
    live = [transport for transport in transports if not transport.is_closing()]
    poll = select.poll()
    for transport in live:
        poll.register(transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
    return len(live) - len(poll.poll(0))
