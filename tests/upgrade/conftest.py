import tempfile

import pytest

from testbed.node import Node


@pytest.fixture
def run_dir():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:  # tmp_path is too long for a socket
        yield path


@pytest.fixture
def start_node(run_dir, lab):
    async def start_node(role="serve", *, workers=1, replicas=1, settings=None):
        node = Node(lab, run_dir, role, workers, settings or {})
        await node.start(replicas)
        return node

    return start_node
