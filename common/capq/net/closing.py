"""Makes a grpc.aio channel safe to use inside anyio's cancel scopes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
import grpc


@asynccontextmanager
async def closing(channel: grpc.aio.Channel) -> AsyncIterator[grpc.aio.Channel]:
    try:
        yield channel
    except asyncio.CancelledError:
        # A cancelled call raises gRPC's own CancelledError, which an anyio scope does not recognise and
        # which would silently end the whole task group. The checkpoint raises the scope's error instead.
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise
    finally:
        with anyio.CancelScope(shield=True):
            await channel.close(None)
