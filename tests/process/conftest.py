import subprocess

import pytest

from testbed.process import CAPQ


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
