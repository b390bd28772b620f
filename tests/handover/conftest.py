import pytest

from testbed.handover import Splitter


@pytest.fixture
async def split(lab):
    """Starts capq before mock prefill and decode replicas. In the end, none of them may hold anything."""
    splitter = Splitter(lab)
    try:
        yield splitter.start
        await splitter.audit()
    finally:
        await splitter.close()


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return request.param
