"""Where scripts/install-programs puts things: outside the clone, so that every clone shares one download."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "capq"
CONDA_PREFIX = FOLDER / "programs"
MODEL = FOLDER / "SmolLM2-135M-Instruct-Q8_0.gguf"
