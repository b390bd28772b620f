"""Where scripts/install-programs puts things: outside the clone, so that every clone shares one download."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "capq"
AGENTS = FOLDER / "agents"
CONDA_PREFIX = FOLDER / "programs"
GGUF_MODEL = FOLDER / "SmolLM2-135M-Instruct-Q8_0.gguf"
OLLAMA_PREFIX = FOLDER / "ollama"
OLLAMA_MODELS = FOLDER / "ollama-models"
SGLANG_PACKAGES = FOLDER / "sglang"
VLLM_ENVIRONMENT = FOLDER / "vllm"
VLLM_MODEL = FOLDER / "SmolLM2-135M-Instruct"
# The name under which each engine serves the model.
MODEL_NAME = "smol"
# Written last into a folder, so that a half-finished install does not count.
STAMP = "capq-stamp"
