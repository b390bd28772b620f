import contextlib

import pytest

from testbed.engines import MockDevice, MockSglang, MockVllm

FLAGS = {MockVllm: {}, MockSglang: {"memory_saver": True, "cpu_backup": True, "health_s": 0.01}}


@pytest.fixture
async def engines(anyio_backend):
    """Starts engines of these kinds, with the models "a", "b" and so on. Their device must see no fault."""
    devices = []
    async with contextlib.AsyncExitStack() as cleanup:

        async def start(*kinds):
            made = [
                kind(models=[name], **FLAGS.get(kind, {}))
                for kind, name in zip(kinds, "abcdef", strict=False)
            ]
            devices.append(MockDevice(*[each for each in made if type(each) in FLAGS]))
            return [await cleanup.enter_async_context(each) for each in made]

        yield start
    assert [fault for device in devices for fault in device.faults] == []


def sharing(*engines, **settings):
    """Gives a pool of engines that name one device."""
    return {"replicas": [{"url": engine.url, "device": "gpu-0"} for engine in engines], **settings}
