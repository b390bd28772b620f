"""TEI and TGI, as far as their sources say who they are. Each answers a request for any model."""

from testbed.engines import apis
from testbed.engines.base import MockEngine, Refusal
from testbed.prompts import CHAT

_EMBEDDING = ("/embed", "/embed_all", "/embed_sparse", "/similarity", "/v1/embeddings")
_ROUTES_OF = {"embedding": _EMBEDDING, "reranker": ("/rerank", "/predict"), "classifier": ("/predict",)}


class _HuggingFace(MockEngine):
    def __init__(self, model, slots, **info):
        super().__init__(slots=slots, models=[model])
        self.info = {"model_id": model, "max_concurrent_requests": slots, **info}
        self.routes = {"GET /health": lambda _: {}, "GET /info": lambda _: self.info}

    def _error(self, path, refusal):
        return {"error": refusal.message, "error_type": refusal.kind}


class MockTei(_HuggingFace):
    """`kind` is that of its model. It has every route, and fails those that the model cannot serve."""

    def __init__(self, model="embedder", kind="embedding", *, slots=8, **info):
        super().__init__(model, slots, model_type={kind: {}}, **info)
        self._own_routes = (*_ROUTES_OF[kind], "/tokenize", "/decode")
        paths = (*_EMBEDDING, "/rerank", "/predict", "/tokenize", "/decode")
        self.routes |= {f"POST {path}": self._infer for path in paths}

    def _infer(self, job):
        if job.path not in self._own_routes:
            raise Refusal(424, "The model is of another kind", "Backend")
        return {"model": self.info["model_id"]}


class MockTgi(_HuggingFace):
    """A version from before /v1/models."""

    def __init__(self, model, *, slots=8):
        super().__init__(model, slots, max_total_tokens=2048)
        self.apis = {CHAT: apis.Chat}
