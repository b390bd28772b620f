import pytest

from testbed.lab import Stack
from testbed.replica import Fleet


@pytest.fixture
def start(lab):
    """Starts capq on a whole configuration, and waits for the replicas that are to be up."""

    async def start(*up, frontends=0, **config):
        lab.configure(**config)
        stack = await lab.stack_before(Fleet(up), "--config", lab.config_file, frontends=frontends)
        return Stack(lab, stack.broker, stack.frontends, lab.fleet)

    return start
