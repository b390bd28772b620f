"""Reads a Prometheus page."""

from prometheus_client.parser import text_string_to_metric_families


def totals(page, **labels):
    """For each name on a Prometheus page, the sum of its series that have these labels."""
    sums = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if labels.items() <= sample.labels.items():
                sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return sums
