"""Outside programs and files that some tests need. `scripts/install-programs` installs them.

A test that lacks one skips on a user's machine. In CI it fails, so that a broken install cannot pass unseen.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import pytest

from scripts.cache import CONDA_PREFIX, MODEL

# Pinned copies come before the user's own. Debian puts nginx in /usr/sbin, which only root has on its PATH.
_FOLDERS = [Path(sys.executable).parent, CONDA_PREFIX / "bin", *os.get_exec_path(), "/usr/sbin"]


def require(name: str) -> str:
    """The path of a program."""
    return shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))) or _missing(name)


def require_model() -> str:
    """The path of a small chat model that llama.cpp can load."""
    return str(MODEL) if MODEL.exists() else _missing(MODEL.name)


def _missing(name: str) -> NoReturn:
    reason = f"needs {name}; scripts/install-programs installs it"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
