import contextlib

import pytest


@pytest.fixture
async def start(lab):
    """Starts the mock engines that it is given, and returns them."""
    async with contextlib.AsyncExitStack() as cleanup:

        async def start(*engines):
            return [await cleanup.enter_async_context(engine) for engine in engines]

        yield start
