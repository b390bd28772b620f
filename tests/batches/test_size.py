"""A batch is never held whole. `benchmarks/batches.py` does this at full size, and times it."""

import pytest

from testbed.large_batch import run_large_batch

pytestmark = pytest.mark.anyio


async def test_a_large_batch_passes_through_little_memory_while_a_stream_flows(lab):
    seen = await run_large_batch(lab, lines=1000, line_bytes=100_000, timeout=90)

    assert seen.worker_peak - seen.memory_before < 0.8 * seen.size
    assert seen.events > 10
