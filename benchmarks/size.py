"""With CAPQ_BENCHMARK_SIZE=small, a benchmark only shows that it runs, and its figures mean nothing."""

import os

IS_SMALL = os.environ.get("CAPQ_BENCHMARK_SIZE") == "small"


def sized(full, small):
    return small if IS_SMALL else full


def sized_workload(workload):
    """Gives a simulator's workload, or the first turns of its first users."""
    return sized(workload, [turns[:3] for turns in workload[:8]])
