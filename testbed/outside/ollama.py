"""A real Ollama server with a small model."""

import hashlib
import json
import tempfile
from pathlib import Path

from scripts.cache import MODEL_NAME as MODEL
from scripts.cache import OLLAMA_MODELS
from testbed.outside.programs import require, require_folder
from testbed.outside.servers import EngineServer

CONTEXT_TOKENS = 2048


class OllamaServer(EngineServer):
    """It has a models folder of its own beside `log`, which holds the small model under each of `models`.

    A name may have a tag, as in "other:135m". With `models=()` nothing has been pulled.
    """

    health_path = "/"

    def __init__(self, port, log, *, slots=1, models=(MODEL,), env=None):
        super().__init__(port, log)
        self.slots = slots
        self.context_tokens = CONTEXT_TOKENS
        self._program = require("ollama")
        self._installed = require_folder(OLLAMA_MODELS)
        self._home = Path(tempfile.mkdtemp(prefix="ollama-", dir=log.parent))
        for name in models:
            self.add_model(name)
        self.start(env)

    def add_model(self, name):
        """Adds the small model under a name, as `ollama pull` would. A running server sees it at once."""
        (original,) = self._installed.glob(f"manifests/*/library/{MODEL}/latest")
        manifest = json.loads(original.read_text())
        blobs = self._home / "models/blobs"
        blobs.mkdir(parents=True, exist_ok=True)
        for layer in (manifest["config"], *manifest["layers"]):
            source = self._installed / "blobs" / layer["digest"].replace(":", "-")
            # Names that share their weights share one runner too, and only the first shows in /api/ps.
            if layer["mediaType"].endswith(".model"):
                layer["digest"] = f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"
            if not (link := blobs / layer["digest"].replace(":", "-")).exists():
                link.symlink_to(source)
        model, _, tag = name.partition(":")
        folder = self._home / "models" / original.parents[1].relative_to(self._installed) / model
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (tag or "latest")).write_text(json.dumps(manifest))

    def start(self, env=None):
        """Kills it if it runs, and starts it on the same port. It does not wait."""
        settings = {"HOME": self._home, "OLLAMA_MODELS": self._home / "models", "OLLAMA_NO_CLOUD": 1}
        settings |= {"OLLAMA_HOST": self.port.address, "OLLAMA_NUM_PARALLEL": self.slots}
        settings |= {"OLLAMA_CONTEXT_LENGTH": CONTEXT_TOKENS, "OMP_NUM_THREADS": 1}
        self._launch([self._program, "serve"], settings | (env or {}))

    async def restart(self, env=None):
        self.start(env)
        await self.until_loaded()

    async def loaded_models(self):
        return [model["name"] for model in (await self.get("/api/ps")).json()["models"]]
