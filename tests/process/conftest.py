import itertools
import subprocess
import tempfile
from pathlib import Path

import pytest

from testbed.process import CAPQ


@pytest.fixture(scope="module")
def folders():
    """It is deleted after the module, since a test's processes write in it until its lab has closed."""
    with tempfile.TemporaryDirectory() as path:
        yield (Path(path, str(number)) for number in itertools.count())


@pytest.fixture
def folder(folders):
    """A folder whose path is short enough for Unix sockets."""
    path = next(folders)
    path.mkdir(mode=0o700)
    return path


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
