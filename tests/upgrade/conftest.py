import os
import subprocess
import sys
import tempfile

import pytest

from scripts import release
from testbed.node import Node
from testbed.outside.programs import skip_or_fail


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The variables under which the `capq` command and its workers are those of the last release."""
    folder = tmp_path_factory.mktemp("release")
    if not release.unpack(folder):
        skip_or_fail(release.MISSING)
    env = {"PYTHONPATH": os.pathsep.join(str(folder / root) for root in release.SOURCE_ROOTS)}
    # `capq` is a namespace, so a package that the release lacked would quietly come from this clone.
    script = (
        "import sys, capq.cli, capq.process.worker_main, capq.process.broker_part\n"
        "for name, module in sys.modules.items(): name.startswith('capq.') and print(module.__file__)"
    )
    files = subprocess.check_output([sys.executable, "-P", "-c", script], env=os.environ | env, text=True)
    assert {file.startswith(str(folder)) for file in files.splitlines()} == {True}
    return env


@pytest.fixture
def run_dir():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:  # tmp_path is too long for a socket
        yield path


@pytest.fixture
def start_node(run_dir, lab):
    async def start_node(role="serve", *, workers=1, replicas=1, settings=None, env=None):
        node = Node(lab, run_dir, role, workers, settings or {})
        await node.start(replicas, env)
        return node

    return start_node
