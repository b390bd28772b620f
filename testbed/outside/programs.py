"""Outside programs and files that some tests need. `scripts/install-programs` installs them.

A test that lacks one skips on a user's machine. In CI it fails, so that a broken install cannot pass unseen.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import pytest

from scripts.cache import CONDA_PREFIX, MODEL

# Pinned copies come before the user's own. Debian puts nginx in /usr/sbin, which only root has on its PATH.
_FOLDERS = [Path(sys.executable).parent, CONDA_PREFIX / "bin", *os.get_exec_path(), "/usr/sbin"]
START_PATIENCE_S = 90


def require(name: str) -> str:
    """The path of a program."""
    return shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))) or _missing(name)


def require_model() -> str:
    """The path of a small chat model that llama.cpp can load."""
    return str(MODEL) if MODEL.exists() else _missing(MODEL.name)


def start_server(program, flags, log, is_ready):
    """Returns its `Popen` once it is ready. It blocks, so a fixture of any scope can call it."""
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with log.open("ab") as output:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    deadline = time.monotonic() + START_PATIENCE_S
    try:
        while not is_ready():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.05)
    except BaseException:
        server.kill()
        server.wait()
        raise
    return server


def _missing(name: str) -> NoReturn:
    reason = f"needs {name}; scripts/install-programs installs it"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
