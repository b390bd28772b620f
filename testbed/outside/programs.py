"""Outside programs and files that some tests need. `scripts/install-programs` installs them.

A test that lacks one skips on a user's machine. In CI it fails, so that a broken install cannot pass unseen.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import pytest

from scripts.cache import CONDA_PREFIX, GGUF_MODEL, OLLAMA_PREFIX, STAMP

# Pinned copies come before the user's own. Debian puts nginx in /usr/sbin, which only root has on its PATH.
_PINNED = [Path(sys.executable).parent, CONDA_PREFIX / "bin", OLLAMA_PREFIX / "bin"]
_FOLDERS = [*_PINNED, *os.get_exec_path(), "/usr/sbin"]


def require(name: str) -> str:
    """The path of a program."""
    return shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))) or _missing(name)


def require_model() -> str:
    """The path of a small chat model that llama.cpp can load."""
    return str(GGUF_MODEL) if GGUF_MODEL.exists() else _missing(GGUF_MODEL.name)


def require_folder(folder: Path) -> Path:
    """A folder of scripts/cache.py, if it was installed to the end."""
    return folder if (folder / STAMP).exists() else _missing(folder.name)


def _missing(name: str) -> NoReturn:
    skip_or_fail(f"needs {name}; scripts/install-programs installs it")


def skip_or_fail(reason: str) -> NoReturn:
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
