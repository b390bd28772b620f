import subprocess
import tempfile
from pathlib import Path

import pytest

from testbed.process import CAPQ


@pytest.fixture
def folder():
    """A folder whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


@pytest.fixture
def launch():
    """Starts `capq` from nothing, with the streams that the test chooses."""
    started = []

    def launch(*arguments, **streams):
        started.append(subprocess.Popen([CAPQ, *map(str, arguments)], **streams))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()
