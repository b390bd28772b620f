"""Asks replicas for their models with a client's own key, where capq has no key to read them with."""

from __future__ import annotations

import asyncio

from capq.admission.catalog import MODELS_PATH, PoolReplica, Told
from capq.apis.http import Request
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClients

TIMEOUT_S = 3.0


async def ask_for_models(replicas: ReplicaClients, request: Request, asked: list[PoolReplica]) -> Told:
    keys = [header for header in request.headers if header[0] in (b"authorization", b"x-api-key")]
    clients = filter(None, (replicas.get(url, pool) for pool, url in asked))
    calls = (call(client, b"GET", MODELS_PATH.encode(), keys, b"", TIMEOUT_S) for client in clients)
    return [(reply.status, reply.body) for reply in await asyncio.gather(*calls)]
