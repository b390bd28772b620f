"""The engines' routes that capq knows, told by how the path ends so that any route prefix works."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, partial

from capq.client.routes import is_under


class Api(Enum):
    OPENAI = auto()  # chat and completions
    RESPONSES = auto()
    ANTHROPIC = auto()
    OLLAMA = auto()
    GRPC = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Endpoint:
    path: str
    route: str = ""  # the end of the path that capq knows; empty if none
    api: Api = Api.OTHER
    generates: bool = False  # it has a prompt to prefill, and may stream
    is_free: bool = False  # it needs no token
    response_id: str = ""
    lists_models: bool = False
    is_plain_route: bool = False  # nothing comes before its known ending
    # These repeat `api`, since in Python 3.11 an enum's members are slow to look up.
    is_grpc: bool = False
    stores: bool = False  # its answer has an id by which a later request may name it


MODELS_PATH = "/v1/models"

_GENERATING = {
    "/v1/chat/completions": Api.OPENAI,
    "/v1/completions": Api.OPENAI,
    "/chat/completions": Api.OPENAI,
    "/v1/responses": Api.RESPONSES,
    "/v1/messages": Api.ANTHROPIC,
    "/api/chat": Api.OLLAMA,
    "/api/generate": Api.OLLAMA,
} | dict.fromkeys(["/completions", "/completion", "/infill", "/generate", "/generate_stream"], Api.OTHER)

_OTHER_INFERENCE = r"""
    (/v1|/v2)?/(embeddings|embedding|embed|rerank|reranking|score|classify|pooling)
    | /v1/(moderations | audio/(transcriptions|translations|speech) | images/(generations|edits))
    | /api/(embed|embeddings)
"""
_FREE = r"""
    /v1/messages/count_tokens | /v1/responses/input_tokens | (/v1)?/(tokenize|detokenize)
    | /v1/responses/(?P<response_id>[\w-]+)(/cancel|/input_items)?
"""
_KNOWN = re.compile(
    rf"(?P<route>(?P<generating>{'|'.join(_GENERATING)}) | {_OTHER_INFERENCE} | (?P<free>{_FREE}))/?$",
    re.VERBOSE | re.ASCII,
)
_GRPC = re.compile(rb"application/grpc($|[+;])")
_LONGEST_ROUTE = 256


def endpoint_of(target: bytes, fields: dict[bytes, bytes], root_path: bytes = b"") -> Endpoint:
    path = target.partition(b"?")[0]
    if root_path and (path + b"/").startswith(root_path + b"/"):
        path = path[len(root_path) :] or b"/"
    if b"te" in fields and _GRPC.match(fields.get(b"content-type", b"")):
        return Endpoint(path.decode("latin-1"), api=Api.GRPC, is_grpc=True)
    return _cached_endpoint(path) if len(path) <= _LONGEST_ROUTE else _endpoint(path)


def _endpoint(raw_path: bytes) -> Endpoint:
    path = raw_path.decode("latin-1")
    match = _KNOWN.search(path[-_LONGEST_ROUTE:])
    if match is None:
        return Endpoint(path, lists_models=is_under(path, MODELS_PATH))
    route = match["route"]
    known = partial(Endpoint, path, route, is_plain_route=path.removesuffix("/") == route)
    if match["generating"]:
        return known(_GENERATING[route], generates=True, stores=_GENERATING[route] is Api.RESPONSES)
    if route == "/v1/responses/compact":  # a generation, though it is spelled like an id
        return known()
    api = Api.ANTHROPIC if route.startswith("/v1/messages") else Api.OTHER
    return known(api, is_free=bool(match["free"]), response_id=match["response_id"] or "")


_cached_endpoint = lru_cache(maxsize=1024)(_endpoint)
