"""A worker's Prometheus metrics: plain counts on the data path, turned into families when scraped.

Labels are pool names, statuses and capq's own error codes, so clients cannot add series.
"""

from __future__ import annotations

import asyncio
import os
import resource
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from itertools import accumulate, pairwise
from operator import add
from pathlib import Path
from typing import TypeVar

import msgspec
from anyio import to_thread
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from capq.frontend.telemetry.samples import Samples

BUCKETS_S = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
GAUGES_EXPIRE_S = 5.0

_Result = TypeVar("_Result")

_COUNTERS = {
    "requests": ("Finished requests. 499 means that the client left.", ["pool", "status"]),
    "batch_requests": ("Those of the class batch, which the rest leave out.", ["pool", "status"]),
    "errors": ("Errors of capq's own, and those inside successful answers.", ["pool", "code"]),
    "retries": ("Requests that moved to another replica.", ["pool"]),
    "resumes": ("Streams that were continued on another replica.", ["pool"]),
    "streams_not_resumed": ("Streams that failed and were not continued.", ["pool", "reason"]),
}
_HISTOGRAMS = {
    "queue_wait_seconds": "Time spent waiting for a slot.",
    "time_to_first_token_seconds": "From a streamed request's arrival to its first token.",
    "request_duration_seconds": "From a request's arrival to its end.",
}
_GAUGES = {
    "requests_in_flight": "Requests that hold a slot.",
    "requests_waiting": "Requests that wait for one.",
    "requests_open": "All requests being served, with or without a slot.",
    "connections": "Open client connections.",
    "body_bytes": "Request bodies held in memory.",
    "workers": "Running workers.",
    "workers_in_touch": "Workers that are in touch with the broker.",
}


class WorkerStatus(msgspec.Struct):
    """What a worker is doing now. Its gauges, a take-over and `capq node drain` all read this."""

    requests_in_flight: float = 0
    requests_waiting: float = 0
    requests_open: float = 0
    connections: float = 0
    body_bytes: float = 0
    workers: float = 0
    workers_in_touch: float = 0
    resident_bytes: float = 0


class Snapshot(msgspec.Struct):
    """What a worker leaves in the shared folder. A successor reads it too, so its fields keep their names."""

    counters: dict[str, list[tuple[tuple[str | int, ...], int]]]
    histograms: dict[str, dict[str, list[float]]]  # by pool: a count for each bucket, then the sum
    gauges: WorkerStatus
    cpu_s: float = 0.0


def _histogram() -> defaultdict[str, list[float]]:
    return defaultdict(lambda: [0.0] * (len(BUCKETS_S) + 2))


class WorkerMetrics:
    def __init__(self, shared_folder: Path | None) -> None:
        """Workers on one port leave snapshots in a shared folder, so that any of them can give the sum."""
        self.samples: defaultdict[str, Samples] = defaultdict(Samples)  # by pool; `count_samples` takes them
        self._folder = shared_folder
        self._one_at_a_time = asyncio.Lock()  # An older snapshot must not replace a newer one.
        self._counters: dict[str, Counter[tuple[str | int, ...]]] = {name: Counter() for name in _COUNTERS}
        self._queue_wait, self._first_token, self._duration = _histogram(), _histogram(), _histogram()

    def error(self, pool: str, code: str) -> None:
        self.count("errors", pool, code)

    def count(self, counter: str, *labels: str) -> None:
        self._counters[counter][labels] += 1

    async def share(self, status: WorkerStatus) -> None:
        if self._folder:
            await self._in_thread(self._publish, status)

    async def render(self, status: WorkerStatus) -> bytes:
        return await self._in_thread(self._render, status)

    async def _in_thread(self, work: Callable[[Snapshot], _Result], status: WorkerStatus) -> _Result:
        async with self._one_at_a_time:
            self.count_samples()
            return await to_thread.run_sync(work, self._snapshot(status), abandon_on_cancel=True)

    def _publish(self, own: Snapshot) -> None:
        if self._folder:
            with suppress(OSError):  # the sum goes stale, and requests go on
                draft = self._folder / f"{os.getpid()}.draft"
                draft.write_bytes(msgspec.msgpack.encode(own))
                draft.replace(draft.with_suffix(".metrics"))

    def _render(self, own: Snapshot) -> bytes:
        """Sums the workers. Only published snapshots count, so that no counter ever seems to fall."""
        self._publish(own)
        shared = list(snapshots(self._folder).values()) if self._folder else []
        return generate_latest(_Sum(shared or [own]))

    def count_samples(self) -> None:
        while self.samples:
            pool, samples = self.samples.popitem()
            self._counters["requests"].update(
                {(pool, code): n for code, n in Counter(samples.statuses).items()}
            )
            _observe(self._queue_wait, pool, samples.queue_waits_s)
            _observe(self._first_token, pool, samples.first_tokens_s)
            _observe(self._duration, pool, samples.durations_s)

    def _snapshot(self, status: WorkerStatus) -> Snapshot:
        histograms = [dict(each) for each in (self._queue_wait, self._first_token, self._duration)]
        return Snapshot(
            {name: list(counter.items()) for name, counter in self._counters.items()},
            dict(zip(_HISTOGRAMS, histograms, strict=True)),
            msgspec.structs.replace(status, resident_bytes=_resident_bytes() if status.workers else 0),
            time.process_time(),
        )


def _observe(histograms: dict[str, list[float]], pool: str, seconds: list[float]) -> None:
    if seconds:
        seconds.sort()
        ends = [0, *(bisect_right(seconds, bound) for bound in BUCKETS_S), len(seconds)]
        added = [*(end - start for start, end in pairwise(ends)), sum(seconds)]
        histograms[pool] = list(map(add, histograms[pool], added))


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    except OSError:  # macOS, which tells only the peak
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@cache
def _version() -> str:
    return version("capq")


def snapshots(folder: Path) -> dict[int, Snapshot]:
    """Reads each worker's snapshot, by process id."""
    found = {}
    for path in folder.glob("*.metrics"):
        with suppress(OSError, ValueError, msgspec.MsgspecError):  # removed, or of another version of capq
            found[int(path.stem)] = _read(path)
    return found


def _read(path: Path) -> Snapshot:
    """Reads a snapshot. A dead worker's counts stay in the sum, but its status does not."""
    snapshot = msgspec.msgpack.decode(path.read_bytes(), type=Snapshot)
    if time.time() - path.stat().st_mtime > GAUGES_EXPIRE_S:
        snapshot.gauges = WorkerStatus()
    return snapshot


class _Sum(Collector):
    def __init__(self, snapshots: list[Snapshot]) -> None:
        self._snapshots = snapshots

    def collect(self) -> Iterator[Metric]:
        yield from map(self._counter, _COUNTERS)
        yield from map(self._histogram, _HISTOGRAMS)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"capq_frontend_{name}", meaning, value=self._gauge(name))
        cpu_s = sum(snapshot.cpu_s for snapshot in self._snapshots)
        yield CounterMetricFamily("process_cpu_seconds", "CPU time of all workers.", value=cpu_s)
        yield GaugeMetricFamily(
            "process_resident_memory_bytes", "Of all workers.", value=self._gauge("resident_bytes")
        )
        build = GaugeMetricFamily("capq_build_info", "Its version.", labels=["version"])
        build.add_metric([_version()], 1)
        yield build

    def _gauge(self, name: str) -> float:
        return sum(getattr(snapshot.gauges, name) for snapshot in self._snapshots)

    def _counter(self, name: str) -> Metric:
        meaning, label_names = _COUNTERS[name]
        family = CounterMetricFamily(f"capq_{name}", meaning, labels=label_names)
        totals: Counter[tuple[str | int, ...]] = Counter()
        for snapshot in self._snapshots:
            totals.update(dict(snapshot.counters.get(name, ())))
        for labels, total in totals.items():
            family.add_metric([str(label) for label in labels], total)
        return family

    def _histogram(self, name: str) -> Metric:
        family = HistogramMetricFamily(f"capq_{name}", _HISTOGRAMS[name], labels=["pool"])
        totals = _histogram()
        for snapshot in self._snapshots:
            for pool, values in snapshot.histograms.get(name, {}).items():
                totals[pool] = list(map(add, totals[pool], values))
        bounds = [*(str(bound) for bound in BUCKETS_S), "+Inf"]
        for pool, (*counts, seconds) in totals.items():
            family.add_metric([pool], list(zip(bounds, accumulate(counts), strict=True)), seconds)
        return family
