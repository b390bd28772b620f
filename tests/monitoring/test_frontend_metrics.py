"""Samples that are counted in bulk give the histogram that counting each would."""

import asyncio
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from capq.frontend.telemetry.metrics import BUCKETS_S, WorkerMetrics, WorkerStatus


def test_every_sample_is_counted_once_in_its_bucket():
    random, metrics, durations_s = Random(0), WorkerMetrics(None), []
    for _ in range(5):
        batch = [*random.choices(BUCKETS_S, k=5), *(10 ** random.uniform(-4, 4) for _ in range(40))]
        metrics.samples["chat"].durations_s += batch
        metrics.samples["chat"].statuses += [200, 200, 503]
        durations_s += batch
        metrics.count_samples()

    families = text_string_to_metric_families(asyncio.run(metrics.render(WorkerStatus())).decode())
    values = {(each.name, *sorted(each.labels.values())): each.value for f in families for each in f.samples}

    name = "capq_request_duration_seconds"
    for bound in BUCKETS_S:
        assert values[f"{name}_bucket", str(bound), "chat"] == sum(each <= bound for each in durations_s)
    assert values[f"{name}_count", "chat"] == len(durations_s)
    assert values[f"{name}_sum", "chat"] == pytest.approx(sum(durations_s))
    assert [values["capq_requests_total", status, "chat"] for status in ("200", "503")] == [10, 5]
    assert ("capq_queue_wait_seconds_count", "chat") not in values


@pytest.mark.anyio
async def test_the_class_batch_is_counted_apart_from_waits_and_failures(lab):
    stack = await lab.stack()
    client = stack.client()
    await client.post(headers={"x-capq-priority": "batch"})
    await client.post()

    families = text_string_to_metric_families((await client.get("/metrics")).body.decode())
    values = {each.name: each.value for f in families for each in f.samples if each.labels.get("pool")}

    names = ("capq_batch_requests_total", "capq_requests_total", "capq_queue_wait_seconds_count")
    assert [values[name] for name in names] == [1, 1, 1]
